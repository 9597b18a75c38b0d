use evalq_core::flow::Dependencies;
use evalq_core::lane::Lane;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

const ROOM: Load = Load { trials: 120, sandboxes: 8, bytes: 100 << 20 };

fn flow(lane: &str, owner: &str, priority: i64, model: &str) -> Flow {
    let dependencies = Dependencies { models: vec![model.into()], sandboxes: String::new() };
    Flow::new(Lane(lane.into()), owner.into(), priority, dependencies)
}

fn want(shares: &mut Shares, flow: &Flow, runs: usize, sample_bytes: usize) {
    shares.sizes.insert(flow.clone(), FlowSize { runs, sample_bytes });
    shares.account(flow).wants_places = true;
}

/// Starts trials until none can, and says how many each flow then has.
fn fill<const N: usize>(shares: &mut Shares, flows: [&Flow; N]) -> [usize; N] {
    while !shares.grant().is_empty() {
        shares.accounts.values_mut().for_each(|account| account.credits.clear());
    }
    flows.map(|flow| shares.account(flow).load.trials)
}

#[test]
fn owners_share_alike_and_then_their_runs() {
    let mut shares = Shares::new(ROOM);
    let [sweep, other, single] = [("a", "x"), ("a", "y"), ("b", "x")].map(|(owner, model)| flow("", owner, 0, model));
    [(&sweep, 200), (&other, 100), (&single, 1)].into_iter().for_each(|(flow, runs)| want(&mut shares, flow, runs, 0));
    assert_eq!(fill(&mut shares, [&sweep, &other, &single]), [40, 20, 60]);
}

#[test]
fn a_priority_counts_only_among_one_owners_runs() {
    let mut shares = Shares::new(ROOM);
    let [high, low, others] = [("a", 9), ("a", 0), ("b", -5)].map(|(owner, priority)| flow("", owner, priority, "x"));
    [&high, &low, &others].into_iter().for_each(|flow| want(&mut shares, flow, 1, 0));
    assert_eq!(fill(&mut shares, [&high, &low, &others]), [60, 0, 60]);
}

#[tokio::test(start_paused = true)]
async fn trials_that_wait_for_a_model_take_nothing_from_others_and_no_more_join_them() {
    for (lane, room) in [("", ROOM.trials), ("agent", ROOM.sandboxes)] {
        let mut shares = Shares::new(ROOM);
        let [busy, free] = ["busy", "free"].map(|model| flow(lane, "", 0, model));
        want(&mut shares, &busy, 1, 0);
        assert_eq!(fill(&mut shares, [&busy]), [room]);
        (0..room).for_each(|_| shares.hold(&busy, "busy", Hold::Throttled, true));
        want(&mut shares, &free, 1, 0);
        assert_eq!(fill(&mut shares, [&busy, &free]), [room, room]);

        (0..room).for_each(|_| shares.hold(&busy, "busy", Hold::Throttled, false));
        tokio::time::advance(POOL_LINGER).await;
        shares.exchange(&free, Load { trials: 1, sandboxes: lane.len().min(1), bytes: 0 }, Load::default());
        assert_eq!(fill(&mut shares, [&busy, &free]), [room, room - 1]);
    }
    let (mut shares, busy) = (Shares::new(ROOM), flow("", "", 0, "busy"));
    want(&mut shares, &busy, 1, 0);
    (0..ROOM.trials / 8).for_each(|_| shares.hold(&busy, "busy", Hold::Outage, true));
    assert_eq!(fill(&mut shares, [&busy]), [0]);
}

#[test]
fn a_held_judge_takes_nothing_from_a_flow_that_shares_only_the_slow_model() {
    let (mut shares, plain) = (Shares::new(ROOM), flow("", "", 0, "slow"));
    let dependencies = Dependencies { models: vec!["slow".into(), "the judge".into()], sandboxes: String::new() };
    let judged = Flow::new(Lane(String::new()), String::new(), 0, dependencies);
    want(&mut shares, &judged, 1, 0);
    fill(&mut shares, []);
    shares.hold(&judged, "slow", Hold::FirstByte, true);
    shares.hold(&judged, "the judge", Hold::Outage, true);
    want(&mut shares, &plain, 1, 0);
    assert_eq!(fill(&mut shares, [&judged, &plain]), [ROOM.trials; 2]);
}

#[test]
fn any_number_of_slow_models_share_a_bounded_room_and_leave_the_rest() {
    for (lane, room) in [("", ROOM.trials), ("agent", ROOM.sandboxes)] {
        let (mut shares, free) = (Shares::new(ROOM), flow(lane, "", 0, "free"));
        for model in (0..12).map(|n| n.to_string()) {
            want(&mut shares, &flow(lane, "", 0, &model), 1, 0);
            shares.hold(&flow(lane, "", 0, &model), &model, Hold::FirstByte, true);
        }
        fill(&mut shares, []);
        want(&mut shares, &free, 1, 0);
        assert_eq!((fill(&mut shares, [&free]), shares.total().trials), ([room], 4 * room));
    }
}

#[test]
fn large_trials_that_wait_for_a_model_leave_room_for_one_of_another() {
    let mut shares = Shares::new(ROOM);
    let [held, free] = ["x", "y"].map(|model| flow("", "", 0, model));
    want(&mut shares, &held, 1, 5 << 20);
    fill(&mut shares, []);
    shares.hold(&held, "x", Hold::Outage, true);
    want(&mut shares, &free, 1, 5 << 20);
    assert_eq!(fill(&mut shares, [&held, &free]), [4, 1]);
}

#[test]
fn large_trials_are_bounded_in_bytes_and_hold_up_no_small_one() {
    let mut shares = Shares::new(ROOM);
    let [large, small] = ["x", "y"].map(|model| flow("", "", 0, model));
    want(&mut shares, &large, 1, 5 << 20);
    assert_eq!(fill(&mut shares, [&large]), [4]);
    want(&mut shares, &small, 1, 5000);
    assert_eq!(fill(&mut shares, [&large, &small]), [4, 116]);
}

#[test]
fn scorers_that_wait_for_sandboxes_do_not_starve_an_agent() {
    let mut shares = Shares::new(ROOM);
    let [scored, agent] = ["", "agent"].map(|lane| flow(lane, "", 0, "x"));
    want(&mut shares, &scored, 1, 0);
    shares.account(&scored).wants_sandboxes = ROOM.trials;
    fill(&mut shares, []);
    want(&mut shares, &agent, 1, 0);
    for _ in 0..20 {
        shares.exchange(&scored, Load { trials: 1, ..SANDBOX }, Load::default());
        fill(&mut shares, []);
    }
    assert_eq!([&scored, &agent].map(|flow| shares.account(flow).load.sandboxes), [4, 4]);
}

#[test]
fn no_limit_is_passed_and_nothing_that_is_wanted_stays_free() {
    for seed in 0..50 {
        let (mut random, mut shares, mut granted) = (StdRng::seed_from_u64(seed), Shares::new(ROOM), Vec::new());
        let flows = [("", "a", 0), ("agent", "a", 1), ("", "b", 0), ("agent", "b", 0)];
        let flows = flows.map(|(lane, owner, priority)| flow(lane, owner, priority, "x"));
        want(&mut shares, &flows[0], 1, 0);
        for _ in 0..100 {
            let flow = &flows[random.random_range(1..flows.len())];
            want(&mut shares, flow, random.random_range(1..9), random.random_range(0..2 << 20));
            shares.account(flow).wants_places = random.random();
            granted.extend(shares.grant());
            shares.accounts.values_mut().for_each(|account| account.credits.clear());
            let total = shares.total();
            assert_eq!(total, granted.iter().fold(Load::default(), |sum, (_, load)| sum + *load), "seed {seed}");
            assert!(total.trials == ROOM.trials && total.sandboxes <= ROOM.sandboxes, "seed {seed}");
            assert!(total.bytes < ROOM.bytes + weight(2 << 20), "seed {seed}");
            for (flow, load) in granted.extract_if(.., |_| random.random_bool(0.2)) {
                shares.exchange(&flow, load, Load::default());
            }
        }
    }
}
