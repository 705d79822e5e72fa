use outboxd_simulator::simulate;

const SEEDS: u64 = 1500;

fn run(first: u64) {
    for seed in (first..SEEDS).step_by(2) {
        assert!(simulate(seed, false).violation.is_none(), "{}", simulate(seed, true));
    }
}

#[test]
fn the_even_seeds_keep_every_promise() {
    run(0);
}

#[test]
fn the_odd_seeds_keep_every_promise() {
    run(1);
}

#[test]
fn a_seed_runs_the_same_every_time_and_with_or_without_its_trace() {
    for seed in 0..10 {
        let traced = simulate(seed, true);
        assert!(traced.trace.contains("streaming"), "{traced}");
        assert_eq!(simulate(seed, true), traced);
        assert_eq!(simulate(seed, false).steps, traced.steps);
    }
}

/// In both, the search for a record that the broker refuses started afresh in every session.
#[test]
fn a_refused_record_is_found_after_a_commit_without_a_note_and_behind_a_missing_topic() {
    for seed in [18_454, 42_601] {
        assert!(simulate(seed, false).violation.is_none(), "{}", simulate(seed, true));
    }
}
