create table drydock_ops.runs (
    id bigint generated always as identity primary key,
    runbook text not null,
    origin text not null,
    digest text not null,
    sources jsonb not null,
    target text not null,
    params json not null,
    withheld text[] not null,
    folder text not null,
    status text not null default 'running'
        constraint runs_status_is_known check (status in ('running', 'stopped', 'aborting', 'succeeded', 'aborted')),
    started_by text not null,
    started_at timestamptz not null default clock_timestamp(),
    finished_at timestamptz,
    executor text,
    executor_token uuid,
    lease_expires_at timestamptz,
    constraint runs_finish_when_closed check ((finished_at is not null) = (status in ('succeeded', 'aborted')))
);

comment on table drydock_ops.runs is 'One execution of a runbook. It is open until it has succeeded or been aborted.';
comment on column drydock_ops.runs.sources is 'The runbook''s files, so that any machine can resume or abort the run.';
comment on column drydock_ops.runs.withheld is 'Parameters that held a password, and so are stored masked.';
comment on column drydock_ops.runs.executor_token is 'Every write checks it, so an executor that was taken over fails.';

create table drydock_ops.held_subjects (
    target text not null,
    subject text not null,
    run_id bigint not null references drydock_ops.runs,
    constraint one_run_holds_a_subject primary key (target, subject)
);

comment on table drydock_ops.held_subjects is
    'The functions and queues of open runs. They outlast the executor, or a second run would record a fence as the original value.';

create table drydock_ops.steps (
    run_id bigint not null references drydock_ops.runs on delete cascade,
    id text not null,
    position integer not null,
    action text not null,
    description text not null,
    status text not null default 'pending'
        constraint steps_status_is_known
        check (status in ('pending', 'started', 'failed', 'done', 'skipped', 'undone', 'not undone')),
    started_at timestamptz,
    finished_at timestamptz,
    summary text not null default '',
    output json not null default '{}',
    memo jsonb not null default '{}',
    primary key (run_id, id)
);

comment on table drydock_ops.steps is 'The plan of a run, and how far each step has come.';
comment on column drydock_ops.steps.output is 'What later steps can read as steps.ID.';
comment on column drydock_ops.steps.memo is 'What the step needs to go on after a crash, such as a command''s intent.';

create table drydock_ops.recorded_settings (
    run_id bigint not null references drydock_ops.runs on delete cascade,
    field text not null,
    name text not null,
    version text not null,
    recorded_by text not null,
    original jsonb not null,
    latest jsonb not null,
    revision text not null,
    released boolean not null default false,
    primary key (run_id, field, name, version)
);

comment on table drydock_ops.recorded_settings is 'Operator state as a run first found it. It is recorded once.';
comment on column drydock_ops.recorded_settings.revision is
    'As the run last saw or left it. Any other revision means that someone else has written.';
comment on column drydock_ops.recorded_settings.released is 'The run no longer restores it.';

create table drydock_ops.events (
    run_id bigint not null references drydock_ops.runs on delete cascade,
    id bigint generated always as identity,
    at timestamptz not null default clock_timestamp(),
    actor text not null,
    step_id text,
    kind text not null,
    message text not null,
    data jsonb not null default '{}',
    primary key (run_id, id)
);

comment on table drydock_ops.events is 'Who did what in a run, and when. Rows are only added.';

create table drydock_ops.target_notes (
    target text not null,
    subject text not null,
    data jsonb not null,
    primary key (target, subject)
);

comment on table drydock_ops.target_notes is
    'What a target must remember and its queue system has no place for, such as who disabled a function.';

update drydock_ops.schema_version set version = 2;
