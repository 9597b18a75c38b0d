//! Functions as tools: their schemas, their results and their failures.

use evalq_core::report::RunStatus;
use serde_json::{Value, json};

use super::{lab, scorer, values};
use crate::support::{Lab, call, script, submit, tool_results};

fn offered(lab: &Lab, name: &str) -> Value {
    let tools = lab.model.last_request()["tools"].as_array().unwrap().clone();
    tools.into_iter().map(|tool| tool["function"].clone()).find(|tool| tool["name"] == name).unwrap_or_default()
}

#[test]
fn the_schema_comes_from_the_annotations_and_the_arguments_arrive_as_their_types() {
    let lab = lab(r#"
import dataclasses, enum, typing
class Speed(enum.Enum):
    FAST = "fast"
@dataclasses.dataclass
class Place:
    city: str
    floor: int = 0
def ship(trial, order: int, to: "list[Place]", speed: Speed | None = None, box: typing.Literal["S", "L"] = "S") -> str:
    """Ships an order.

    Args:
        order: Its number,
            as printed.
    """
    return repr((order, to, speed, box))
"#);
    let steps = [
        call("ship", r#"{"order": 123456789012345678901, "to": [{"city": "Lima", "floor": 2.0}], "speed": "fast"}"#),
        call("ship", json!({"order": "seven", "to": []})),
        call("ship", json!({"order": 7, "to": [], "colour": "red"})),
        submit(),
    ];
    let trial = lab.trial(json!({"dataset": [script(steps)], "tools": {"ship": {"function": "own.py:ship"}}}));
    let results = tool_results(&trial);
    assert_eq!(results[0].content, "(123456789012345678901, [Place(city='Lima', floor=2)], <Speed.FAST: 'fast'>, 'S')");
    assert!(results[1].error.is_some() && results[2].content.contains("colour"), "{results:#?}");
    let place = json!({"type": "object", "properties": {"city": {"type": "string"}, "floor": {"type": "integer"}}, "required": ["city"]});
    let properties = json!({
        "order": {"type": "integer", "description": "Its number, as printed."},
        "to": {"type": "array", "items": place},
        "speed": {"anyOf": [{"type": "string", "enum": ["fast"]}, {"type": "null"}]},
        "box": {"type": "string", "enum": ["S", "L"], "default": "S"},
    });
    let parameters = json!({"type": "object", "properties": properties, "required": ["order", "to"]});
    assert_eq!(
        offered(&lab, "ship"),
        json!({"name": "ship", "description": "Ships an order.", "parameters": parameters})
    );
}

#[test]
fn only_a_tool_error_or_a_timeout_is_the_models_to_deal_with() {
    let lab = lab(r#"
def act(trial, how: str):
    trial.store.setdefault("calls", []).append(how)
    if how == "refuse": raise evalq.ToolError("No such order.")
    if how == "hang": time.sleep(1000)
    if how == "image": return ["Here: é", evalq.Image(b"\x89PNG....")]
    if how == "shell":
        trial.sandbox.write("note", "hi")
        return {"said": trial.sandbox.exec(["cat", "note"]).stdout}
    return trial.row["missing"]
def calls(trial): return len(trial.store["calls"])
"#);
    let act = |how| call("act", json!({"how": how}));
    let rows = [
        script(["refuse", "hang", "image", "shell", "rm"].map(act).into_iter().chain([submit()])),
        script([act("fail")]),
    ];
    let tools = json!({"act": {"function": "own.py:act", "timeout": 2, "watch": ["shell"], "deny": ["^rm"]}});
    let run: RunStatus =
        lab.start_run(json!({"dataset": rows, "tools": tools, "scorers": scorer("calls")}), &[]).exits(1).json();
    let trials = lab.results(&run);
    let results = tool_results(&trials[0]);
    let expected = [
        "Error: No such order.",
        "Error: timed out after 2 s",
        "Here: é",
        r#"{"said": "hi"}"#,
        "Error: this call is not allowed",
    ];
    assert_eq!(Vec::from_iter(results[..5].iter().map(|result| &result.content)), expected);
    assert_eq!(
        (results[2].images[0].media_type.as_str(), results[2].images[0].at, results[3].flags.len()),
        ("image/png", 8, 1)
    );
    assert_eq!(values(&lab, &run), [Some(3.), None]);
    assert!(trials[1].outcome.error.as_ref().unwrap().contains("KeyError: 'missing'\nTraceback"));
}

#[test]
fn a_tool_can_be_made_for_each_trial() {
    let lab = lab(r#"
import typing
def menu(trial):
    if not trial.row["dishes"]: return None
    async def order(dish: typing.Literal[tuple(trial.row["dishes"])]):
        """Orders a dish."""
        return (await trial.sandbox.exec(f"echo one {dish}")).stdout
    return order
def echo(**arguments): return arguments
"#);
    let schema = json!({"type": "object", "properties": {"dish": {"enum": "{{ row.dishes }}"}}});
    let tools = json!({
        "order": {"function": "own.py:menu", "deferred": true},
        "echo": {"function": "own.py:echo", "schema": schema, "when": "row.dishes", "description": "For {{ sample_id }}"},
    });
    let run = |dishes: Value| {
        let mut row = script([call("order", json!({"dish": "soup"})), call("echo", json!({"dish": "soup"})), submit()]);
        row["dishes"] = dishes;
        lab.trial(json!({"dataset": [row], "tools": tools}))
    };
    let trial = run(json!(["soup"]));
    assert_eq!([0, 1].map(|n| tool_results(&trial)[n].content.clone()), ["one soup\n", r#"{"dish": "soup"}"#]);
    assert_eq!(offered(&lab, "order")["parameters"]["properties"]["dish"]["enum"], json!(["soup"]));
    assert_eq!(offered(&lab, "echo")["description"], "For 1");
    run(json!([]));
    assert_eq!([offered(&lab, "order"), offered(&lab, "echo")], [Value::Null, Value::Null]);
}

#[test]
fn a_union_leaves_an_argument_as_the_model_gave_it() {
    let lab = lab(r#"
def echo(it: list[int] | list[float] | list[list[str]] | list[str] | None = None,
         point: tuple[int, int] | tuple[int, int, int] = (0, 0)) -> str:
    return repr(it or point)
"#);
    let cases = [
        (json!({"it": [1, 2.0]}), "[1, 2]"),
        (json!({"it": [1.5, 2]}), "[1.5, 2.0]"),
        (json!({"it": ["007"]}), "['007']"),
        (json!({"point": [1, 2, 3]}), "(1, 2, 3)"),
    ];
    let steps = cases.iter().map(|(arguments, _)| call("echo", arguments.clone())).chain([submit()]);
    let trial = lab.trial(json!({"dataset": [script(steps)], "tools": {"echo": {"function": "own.py:echo"}}}));
    let results = Vec::from_iter(tool_results(&trial).iter().take(4).map(|result| result.content.clone()));
    assert_eq!(results, cases.map(|(_, received)| received));
}
