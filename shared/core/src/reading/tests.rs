//! What is read from replies and targets as models and datasets write them.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::typography::{fold, plain};
use super::{letters, numeric, words};

fn reads(reply: &str, target: &str) -> Option<bool> {
    let target = numeric::target(target).unwrap_or_else(|| panic!("{target} is no target"));
    numeric::answer(reply, "").ok().map(|reading| reading.is(&target, |_| false))
}

fn assert_all_read(cases: &[(&str, &[&str])]) {
    let cases = cases.iter().flat_map(|(target, replies)| replies.iter().map(move |reply| (*reply, *target)));
    assert_eq!(cases.filter(|(reply, target)| reads(reply, target) != Some(true)).collect::<Vec<_>>(), []);
}

#[test]
fn numbers_are_read_as_people_write_them() {
    assert_all_read(&[
        (
            "1000",
            &["1,000", "$1,000.00.", "1e3", "1E+3", "1{,}000", r"1,\!000", r"1\,000", "1\u{202f}000", "1'000", "10^3"],
        ),
        ("1234567.5", &["1.234.567,5", "12,34,567.5", "1\u{a0}234\u{a0}567,50 €", "١٬٢٣٤٬٥٦٧٫٥"]),
        ("2500", &[r"2.5 \times 10^{3}", r"2.5 \cdot 10^3", "2.5×10³", "2.5 x 10^3 J", "2.5*10**3", "2.5 thousand"]),
        (
            "42",
            &["42!", "(42).", "**42**", "*42*", "42%", "42.0", "042", "7, then 42,", "US$42", "42km", "$42/h", "[42]"],
        ),
        ("42", &["４２", "৪২", "४२", "๔๒", "۴۲", "𝟒𝟐", "共42个。", r"42^\circ", r"42^{\circ}C", r"42\%"]),
        (
            "42",
            &[
                r"42 \text{cm}^2",
                "42 m²",
                "42 m s^-1",
                "42 mol of H₂O",
                r"42 g of CO_2",
                "42 g of Ca(OH)2",
                "42, by GPT-4",
                "42 mol L-1 of Fe2(SO4)3",
            ],
        ),
        ("-3", &["−3", "x=-3", "(-3)", "-$3", "$-3", r"-\$3", "-€3", "is -3.", "**-3**", "–3", "答案是-3", "x = - 3"]),
        ("-3", &["ANSWER: - 3", "It is minus 3.", "答案：负3"]),
        ("700000", &["7 lakh", "7000 hundred"]),
        (
            "4",
            &[
                "1/3 dozen",
                "ANSWER: <4>",
                "ANSWER: <b>4</b><br>",
                "ANSWER:\n> 4",
                "ANSWER: 2*2 = <<2*2=4>>4",
                "ANSWER: $4/day",
            ],
        ),
        ("5", &["- 5", "so--5", "so—5", "so.5", "...5", "+5", "10 - 5 = 5", "<<2+3=5>>5"]),
        ("0.5", &[".5", "$.50", "5e-1", "5×10⁻¹", "1/2", "½", "0,5", r"\frac12", r"\dfrac{5}{10}", "1.5/3"]),
        ("2.75", &["2 3/4", "2¾", r"2\frac{3}{4}", "2 and 3/4 cups"]),
        ("-0.75", &["-3/4", r"-\frac{3}{4}", r"\frac{-3}{4}", r"$- \frac{3}{4}$", r"\frac{3}{-4}", "-.75"]),
        ("1/3", &["2/6", "10/30", "⅓", "1/3 ≈ 0.333"]),
        ("0.25", &["0.25 or 25%", "1/4, or 0.25"]),
        ("1800000000", &["1.8 billion", "18亿"]),
        ("0", &["-0", "0.00", "0/7"]),
    ]);
}

#[test]
fn near_numbers_are_told_apart() {
    for (reply, target) in [
        ("711", "11"),
        ("5", "-5"),
        ("100000.4", "100000"),
        ("9007199254740993", "9007199254740992"),
        ("1/3", "0.3333333333333333"),
        ("3/4", "4"),
        ("4 1/2", "0.5"),
        ("10²", "102"),
        ("1.8 billion", "1.8"),
    ] {
        assert_eq!(reads(reply, target), Some(false), "{reply}");
    }
    let target = numeric::target("1.8").unwrap();
    assert!(numeric::answer("1.8 Billion", "").unwrap().is(&target, |word| word == "billion"));
}

#[test]
fn a_marked_number_beats_a_later_one() {
    assert_all_read(&[(
        "24",
        &[
            r"It costs \boxed{24} for the 8 tins.",
            r"\boxed{20}. No, \boxed{\textbf{24}\text{ tins}}, not 25.",
            r"\boxed{x = 24} after 3 steps",
            "ANSWER: 24\nConfidence: 90%",
            "ANSWER: 24kgs",
            "**Answer:** $24 (8 tins at $3)",
            "ANSWER: 24\nWith 1 more tin the answer is 27.",
            "So.\nFinal answer: He pays $24.\nI checked 2 ways.",
            "### Final Answer\n\n24\n\nChecked 2 ways.",
            "#### 24\nThat took 3 steps.",
            "#### 1. Multiply\n8 × 3 = 24",
            "The answer is 24, because 27 - 24 = 3.",
            "The answer is 8 × 3 = 24 for 8 tins.",
            "The answer is approximately 24 for 8 tins.",
            "<answer>24</answer> in 3 steps",
            r#"{"answer": "24", "steps": 3}"#,
            "答案是24，共3步",
            "He pays **$24** for 8 tins.",
            "**Step 1:** Take 8.\n**2. Multiply**\nThat makes 24.",
            "2 + 6 = **8** tins, and 8 × 3 = 24",
            "Answer: 2 + 6 = 8 tins.\nSo he pays 24.",
            "Answer:\n1. Take 8 tins.\n2. Pay 24.",
            "Answer: Take the 8 tins.\nThey cost 24.",
            "A common wrong answer is 11. It is 24.",
            "It is 24 (to 2 places).",
            "It is 24 [1].",
            "The answer is 21. Wait, no: there are 8 tins. He pays $24.",
            "24\n\nThat is 8 tins at $3.",
            "He got 24 out of 30.\nConfidence: 90%",
            "**He pays $24.**\n\nThat is 8 tins at $3.",
            "ANSWER: 24 — 8 tins at $3",
            "ANSWER: 21\nWait, that is wrong. The answer is 24.",
            "If the answer is 21, one tin is free. So it is 24.",
            "Multiply the price ($3) by the tins to get the total ($24).",
            "答案是24，8罐",
            "8 × 3 = 24. So he pays 24 for the 8 tins.",
            "24 × 2 = 48. Half of 48 is 24.",
            "It is 24, not 25.",
        ],
    )]);
}

#[test]
fn a_bold_number_or_an_opening_label_yields_to_more_working() {
    assert_all_read(&[(
        "24",
        &[
            "He buys **8** tins at $3 each, so he pays $24.",
            "He has **8 tins**.\n\nSo he pays 8 × 3 = $24.",
            "1. Tins: 2 + 6 = **8**\n2. Each costs $3.\n\nHe pays $24.",
            "**Step 1.** Tins: 8\n\nHe pays $24",
            "**Step 1.**\nHe pays $24",
            "Answer: 8 tins are on the shelf.\nEach is $3.\nHe pays $24.",
            "The count is **8**.\n\nSo he pays $24.",
            "Answer: 3 times 8 is 24",
            "What does he pay?\nAnswer: 8 tins are bought.\nHe pays $24.",
            "He buys **8** tins. The cost from these comes to $24.",
            "To get the answer: 2 + 6 = 8 tins.\n8 * 3 = 24.",
            "Answer: 24 dollars per day.\nHe buys 8 tins at $3.",
            "**24**\n\nHe buys 8 tins at $3.",
            "He pays **$24**.\n\nExplanation: he buys 8 tins at $3.",
            "He pays **$24**, because each tin is $3.",
            "He pays **$24** (8 tins, at $3).",
        ],
    )]);
}

#[test]
fn a_marked_sentence_gives_the_number_that_it_is_about() {
    assert_all_read(&[(
        "24",
        &[
            "So.\nFinal Answer: He pays **$24** and gets 8 tins.",
            "So.\nFinal Answer: It takes 24 hours to paint the 3 rooms.",
            "So.\nFinal Answer: It takes 24 hours to paint 3 rooms.",
            "So.\nFinal Answer: In 2 days, he earns $24.",
            "So.\nFinal Answer: The cost of 8 tins is $24.",
            "So.\nFinal Answer: He buys 8 tins for a total of $24.",
            "Answer: He earns $24 in 2 days.",
            "So.\nFinal Answer: 3 rooms take 24 hours.",
            "The answer is that he earns $24 in 2 days.",
            "**He earns $24 in 2 days.**",
            "So.\nANSWER: Mr. Lee earns $24 in 3 days.",
            "So.\n### Final Answer:\nThe total cost of the 3 shirts is:\n\n**$24**",
            "So.\nFinal Answer: The cost of the 3 shirts is:\n\\[\n3 \\times 8 = 24\n\\]\nHope that helps.",
            "So.\nFinal Answer: He pays $24, as follows:\n3 shirts\n8 dollars each",
            "So.\nFinal Answer: He pays $24, as follows:\n3 shirts at $8 each",
            "So.\nFinal Answer: The cost of the 3 shirts is:\n\n**$24** (at $8 each)",
            "So.\nFinal Answer: The bank needs 24 ATMs. Each serves 50 people.",
            r#"{"answer":24,"explanation":"She has 12 left. Each sells for $2."}"#,
            r#"{"answer":"24","explanation":"She has 12 left. Each sells for $2."}"#,
        ],
    )]);
    for (question, expected) in [("What do 8 tins cost?", "24"), ("How many tins does $24 buy?", "8")] {
        assert_eq!(numeric::answer("So.\nANSWER: He gets 8 tins for $24.", question).unwrap().written, expected);
    }
}

#[test]
fn part_of_something_is_no_number() {
    let parts = [
        r"\boxed{5\sqrt{7}}",
        r"\boxed{7\pi}",
        r"\boxed{\frac{\pi}{7}}",
        r"\boxed{\frac{7}{x}}",
        r"\boxed{0.\overline{7}}",
        r"7 gives \boxed{e}",
        r"\boxed{7, 8}",
        r"\boxed{6} or \boxed{7}",
        r"\boxed{7x^2}",
        r"\boxed{x + 7}",
        r"\log 7",
        "3^7",
        r"\boxed{7!}",
        r"\boxed{7ab}",
        r"\boxed{7 \text{ h } 5 \text{ min}}",
        r"\boxed{[7, \infty)}",
        r"\boxed{(7, t)}",
        r"\boxed{|t| - 7}",
        r"\boxed{\lceil t \rceil + 7}",
        r"\boxed{uv + 7}",
        r"\boxed{7r}",
        r"\boxed{7pq}",
        r"\boxed{<7}",
        "ANSWER: ≤7",
        "ANSWER: x >= 7",
        "ANSWER: 7+",
        "≥7",
        ">7",
        "ANSWER: not 7",
        r"\boxed{7|t|}",
        r"\boxed{7θ}",
        r"\boxed{7/t}",
        r"\boxed{7, t}",
        "ANSWER: 7h05",
        "ANSWER: at least 7",
        "It is less than 7.",
        "It is more than **7**.",
        "It is between 2 and 7.",
        "ANSWER: 7 or more",
        "It costs $7M.",
        "ANSWER: 7 Millionen",
        "7 hundred thousand",
        "It is 7 and a half.",
        "ANSWER: 7 hours 5 minutes",
        "It is 5 feet and 7 inches.",
        "10 minus 7",
        "I don't think the answer is 7.",
        "ln 7",
        "(x, 7)",
        "3⁷",
        "3**7",
        "e^7",
        "√7",
        "7π",
        "sqrt(7)",
        "f(7)",
        "3 + 7",
        "10-7",
        "10 -7",
        "3–7",
        "7i",
        "(3, 7)",
        "(3,7)",
        "3:7",
        "1/2/7",
        "1.2.7",
        "1,3,7",
        "x < 7",
        "7/0",
        "6 or 7",
        "ANSWER: 7 or 8",
        "ANSWER: 7 to 8",
        "The answer is 7 + x.",
        "3 + 4 = 7\nANSWER: unknown",
        "no digits, - or . here",
    ];
    let read = parts.iter().filter_map(|reply| Some((*reply, numeric::answer(reply, "").ok()?.written)));
    assert_eq!(read.collect::<Vec<_>>(), []);
}

#[test]
fn a_target_is_one_number() {
    for target in [
        r"3\sqrt{5}",
        "(2, 9)",
        "4:30",
        "2, 3",
        "2,3",
        "3 or 4",
        "5-6",
        "2^8",
        "x+1",
        "4x",
        ">4",
        "≤ 4",
        "4+",
        "over 4",
        "4M",
        "CO2",
        "2024-01-05",
        "1 h 5 min",
    ] {
        assert_eq!(numeric::target(target), None, "{target}");
    }
    for target in ["$1,200", "1200 cm^2", "x = 1200", "2 × 600 = 1200\n#### 1,200", r"Twice 600 is $\boxed{1200}$."] {
        assert_eq!(numeric::target(target), numeric::target("1200"), "{target}");
    }
}

fn assert_all_choose(expected: Option<&str>, replies: &[&str]) {
    let options = ["Rome", "O", "E. coli", "Both (A) and (B)"].map(String::from);
    let read = replies.iter().map(|reply| (*reply, letters::answer(reply, &options).ok().map(String::from_iter)));
    assert_eq!(read.filter(|(_, letters)| letters.as_deref() != expected).collect::<Vec<_>>(), []);
}

#[test]
fn letters_are_read_as_models_write_them() {
    assert_all_choose(
        Some("B"),
        &[
            "ANSWER: B",
            "Answer: A?\nNo.\n**Answer:** (b).\nHope that helps.",
            "ANSWER: B\n\nWhy this answer: A cell needs it.",
            "ANSWER: B\nSome think the answer is C.",
            "ANSWER: B since cells need it",
            "ANSWER: B because (A) and (C) are wrong",
            "ANSWER: B, I think",
            "ANSWER: Choice B",
            r"ANSWER: \mathbf{B}",
            r"So the final answer is $\boxed{\text{(B)}}$",
            "**ANSWER**:\nB",
            "ANSWER: B) Vitamin C",
            "ANSWER: B. USA",
            "A. Lincoln is too early.\nB. Kennedy fits.\nThe correct answer is:\n\nB. John F. Kennedy",
            r#"{"answer":"B","explanation":"A is a city."}"#,
            "ANSWER: B) O",
            "ANSWER: **B**. A fine gas",
            "The answer is (B).",
            "The answer is A. No, the answer is B.",
            "The correct option is **B**, as A is a city.",
            "Therefore, option B is the correct answer.",
            "答案：Ｂ",
            r#"{"answer": "B"}"#,
            "The answer is O (B).",
            "B. O is a gas.",
            "The answer is (B). If it were a city, the answer is (A).",
            r"The answer is \( B \).",
            "The answer is B. Here are all the answers:\nA. Rome\nB. O",
            "答案是B。",
            "**B**.",
            "b",
            "B) O",
            "B. Cells need it.",
            "B - O",
            "Hence, option B.",
            "Cells need it. That corresponds to choice (B).",
            "Cells need it, so it's (B).",
            "The correct statement is B.",
            "B\n\nWhy:\nA. Rome is a city\nC. E. coli is alive",
            "La respuesta correcta es B.",
            "A resposta correta é B.",
            "正解はBです",
            "**A** is wrong, so take **B**.",
            "I don't think it is a city, so the answer is B.",
            "B\n\nCells need it.",
            "It must be **B) O**, which cells need.",
        ],
    );
    assert_all_choose(Some("A"), &["ANSWER: A because it is a city", "The answer is Rome.", "rome"]);
    assert_all_choose(Some("C"), &["ANSWER: B\nANSWER: C", "ANSWER: E. coli"]);
    assert_all_choose(Some("D"), &["ANSWER: D) Both (A) and (B).", "The answer is both (A) and (B)."]);
    assert_all_choose(Some("AC"), &["ANSWER: C, A", "ANSWER: A and C", "ANSWER: AC", "ANSWER: A) red, C) blue", "A,C"]);
}

#[test]
fn prose_and_hedges_choose_nothing() {
    assert_all_choose(
        None,
        &[
            "",
            "A city is never a gas.",
            "B is wrong",
            "A. A. Milne never said so.",
            "B. cereus is alive.",
            "**A** is wrong. It is a gas.",
            "It is not **A**.",
            "A) Rome is incorrect.",
            "I do not think the answer is A.",
            "So option A is wrong.",
            "That rules out option A.",
            "It is (A) or it is (B).",
            "A) Rome\nB) O\nIt is hard to say.",
            "ANSWER: A good question",
            "ANSWER: I cannot say",
            "ANSWER: Both",
            "ANSWER: DNA",
            "ANSWER: B or C",
            "ANSWER: A, B or C",
            "ANSWER: (B) or (C)",
            "ANSWER: B/C",
            "ANSWER: B. Or C.",
            "ANSWER: A-D",
            "ANSWER: B\nWait. Final answer: none of these",
            r"\boxed{B} or \boxed{C}",
            "The answer is a gas.",
            "The answer is not B.",
            "The answer is B cells.",
            "A tempting answer is (B).",
        ],
    );
}

#[test]
fn typography_makes_no_difference_and_accents_do() {
    for (one, other) in [
        ("l’eau", "L'EAU"),
        ("“a” «b»", "\"a\" \"b\""),
        ("Peru\u{301}", "Perú"),
        ("Saint\u{2011}Denis", "Saint-Denis"),
        ("ﬁn…", "fin..."),
        ("co\u{ad}op\u{200b}", "coop"),
        ("Ａ\u{a0}1", "a 1"),
        ("H₂O", "H2O"),
    ] {
        assert_eq!(fold(one), fold(other));
    }
    for (one, other) in [("pate", "pâté"), ("10²", "102"), ("1½", "11/2"), ("'a'", "\"a\"")] {
        assert_ne!(fold(one), fold(other));
    }
}

#[test]
fn words_are_found_whole() {
    let holds = |text, target| words::spaced(&fold(text)).contains(&words::spaced(&fold(target)));
    for (target, whole, parts) in [
        ("no", &["No.", "_no_", "answer:no", "no—never"][..], &["I know", "not", "no_one"][..]),
        ("can", &["I can."], &["I can't"]),
        ("Oslo", &["Oslo’s port", "d'Oslo", "是Oslo市"], &["Osloer"]),
        ("New York", &["new\nyork"], &["New Yorker"]),
        (
            "57",
            &["It is 57.", "$57", "50-57", "56,57"],
            &["157", "5.7", "57.5", "-57", "−$57", ".57", "1,057", "57,000"],
        ),
        ("57", &["57kg", "$57.00", "57.0 m"], &["1/57", "57/60", "2^57", "57²", "10:57", "57.05", "57x", "57af9"]),
        ("1990", &["on 5/6/1990", "1990/91"], &["the 1990s"]),
        ("1/5", &["It is 1/5."], &["1/50", "11/5"]),
        ("stick", &["a stick-on label"], &["non-stick", "anti‑stick"]),
        ("-57", &["x = −57"], &["57", "60-57"]),
        ("東京", &["それは東京都です"], &["京都"]),
        ("서울", &["서울입니다"], &["서산"]),
        ("ไทย", &["ประเทศไทยครับ"], &["ไท"]),
        ("C++", &["in C++."], &["in C."]),
    ] {
        assert!(whole.iter().all(|text| holds(text, target)), "{target}");
        assert!(!parts.iter().any(|text| holds(text, target)), "{target}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn equal_exactly_when_the_values_are(a in -30..30_i64, b in 1..30_i64, c in -30..30_i64, d in 1..30_i64) {
        prop_assert_eq!(reads(&format!("{a}/{b}"), &format!("{c}/{d}")), Some(a * d == c * b));
        prop_assert_eq!(reads(&format!("{}/{b}", a * b), &format!("{a}.0")), Some(true));
    }

    #[test]
    fn text_around_a_marked_answer_changes_nothing(noise in r"[-0-9.,e/^{}×−\\a*( ]{0,30}", value: i64) {
        prop_assert_eq!(reads(&format!("{noise}\nANSWER: {value}\n{noise}"), &value.to_string()), Some(true));
        prop_assert_eq!(reads(&format!("{noise}\nIt is {value}.").replace('*', ""), &value.to_string()), Some(true));
    }

    #[test]
    fn any_text_can_be_read(text in r"(ANSWER:|answer is |\\boxed\{|\\frac|\*\*|####|</answer>| or |negative |[-01.,=≈^/{}()$²½é万AB \n]){0,16}") {
        let _ = (numeric::answer(&text, &text), numeric::target(&text), letters::answer(&text, &["é".into(), String::new()]));
        prop_assert_eq!(plain(&plain(&text)).into_owned(), plain(&text));
        prop_assert!(words::spaced(&text).ends_with(' '));
    }
}
