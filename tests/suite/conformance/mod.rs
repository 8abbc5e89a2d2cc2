//! What every kind of sandbox must do. Each test is run once for each back end.

mod choosing;
mod credentials;
mod exec;
mod images;
mod isolation;
mod large_volumes;
mod link;
mod network;
mod programs;
mod pushing;
mod runtimes;
mod saving;
mod spares;
mod volumes;

use pg_agents_tests::Worker;

macro_rules! on_every_backend {
    ($($topic:ident::$test:ident,)*) => {
        on_every_backend!(docker is Docker, cfg(test): $($topic::$test)*);
        on_every_backend!(bubblewrap is Bubblewrap, cfg(test): $($topic::$test)*);
        on_every_backend!(kubernetes is Kubernetes, ignore = "make test-kubernetes": $($topic::$test)*);
    };
    (but Kubernetes: $($topic:ident::$test:ident,)*) => {
        on_every_backend!(docker_locally is Docker, cfg(test): $($topic::$test)*);
        on_every_backend!(bubblewrap_locally is Bubblewrap, cfg(test): $($topic::$test)*);
    };
    ($module:ident is $backend:ident, $when:meta: $($topic:ident::$test:ident)*) => {
        mod $module {
            $(
                #[tokio::test]
                #[$when]
                async fn $test() {
                    super::$topic::$test(pg_agents_tests::Backend::$backend).await;
                }
            )*
        }
    };
}

on_every_backend! {
    credentials::a_child_clones_and_pushes_with_its_parents_credential_until_that_is_revoked,
    exec::exec_survives_whatever_a_command_does,
    images::the_official_sdk_and_psql_work_unchanged_in_a_custom_image,
    images::agentctl_needs_nothing_from_the_image,
    images::a_missing_image_or_command_is_reported_in_words_that_say_what_to_do,
    isolation::a_sandbox_has_its_limits_no_network_no_privileges_and_none_of_the_workers_secrets,
    isolation::a_sandbox_dies_with_its_worker_and_the_next_one_removes_what_is_left,
    large_volumes::every_change_to_a_cached_volume_is_saved_and_no_run_sees_anothers_unsaved_ones,
    link::a_sandbox_logs_in_only_as_itself_even_when_the_server_trusts_everyone,
    link::a_drivers_cancel_request_reaches_the_server,
    link::each_startup_setting_takes_effect_or_is_refused,
    network::a_sandbox_reaches_only_the_hosts_that_both_lists_allow_and_each_try_is_audited,
    programs::each_way_of_ending_gets_the_right_status,
    programs::logs_are_readable_during_the_run_bounded_and_cleaned_of_bytes_that_are_no_text,
    programs::an_exit_settles_only_the_tasks_that_were_open_when_the_run_began,
    pushing::an_agent_pushes_an_image_by_digest_and_gets_a_result_from_a_child_that_runs_it,
    pushing::an_image_of_the_workers_machine_is_a_base_and_no_other_is_pulled_unless_it_is_listed,
    runtimes::a_runtime_is_shared_across_workers_until_it_is_revoked_and_outlives_its_worker,
    runtimes::a_server_on_stdio_keeps_its_state_between_calls,
    saving::a_program_whose_files_could_not_be_saved_fails_whatever_it_answered,
    saving::a_program_that_is_cancelled_or_times_out_keeps_its_files_and_one_that_is_terminated_does_not,
    volumes::volumes_come_and_go_between_commands_and_a_read_only_one_never_changes,
    volumes::two_writers_are_merged_by_file_and_a_conflict_keeps_both,
}

on_every_backend! {
    but Kubernetes:
    spares::a_spare_is_locked_down_as_a_new_sandbox_is_and_serves_only_a_run_of_its_shape,
    spares::a_spare_serves_one_run_and_has_nothing_of_any_other,
    spares::a_spare_is_passed_over_if_it_has_died_or_hangs_or_its_image_has_changed,
    spares::spares_are_bounded_shared_among_shapes_and_removed_at_shutdown,
    spares::a_spare_expires_and_those_of_a_killed_worker_are_removed_but_no_live_ones,
}

/// A worker is held to each limit that it did not say it lacks a cgroup for.
fn has_cgroup(worker: &Worker, controller: &str) -> bool {
    !worker.log().contains(&format!("because it has no {controller} cgroup"))
}
