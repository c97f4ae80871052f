create schema drydock;
comment on schema drydock is 'The Drydock job queue. Change jobs only through its functions.';

create table drydock.schema_version (
    only_row boolean primary key default true constraint schema_version_has_one_row check (only_row),
    version integer not null,
    oldest_client integer not null
);
comment on table drydock.schema_version is 'The version of this schema, and the oldest client version that works on it.';
insert into drydock.schema_version (version, oldest_client) values (1, 1);

create table drydock.settings (
    only_row boolean primary key default true constraint settings_has_one_row check (only_row),
    notify boolean not null default true,
    max_enqueue_batch integer not null default 10000,
    max_claim_batch integer not null default 2000,
    max_claim_bytes integer not null default 16777216,
    max_page integer not null default 1000,
    max_maintenance_batch integer not null default 5000,
    max_payload_bytes integer not null default 8388608,
    max_result_bytes integer not null default 8388608,
    max_error_chars integer not null default 8000,
    max_history integer not null default 100,
    max_crashes integer not null default 5,
    default_max_attempts integer not null default 10,
    default_backoff interval not null default '1 second',
    max_backoff interval not null default '1 hour',
    claim_cap interval not null default '24 hours',
    completed_retention interval not null default '24 hours',
    cancelled_retention interval not null default '24 hours',
    dead_retention interval,
    worker_retention interval not null default '24 hours',
    constraint bounds_are_positive check (
        0 < least(max_enqueue_batch, max_claim_batch, max_claim_bytes, max_page, max_maintenance_batch, max_history,
                  max_payload_bytes, max_result_bytes, max_error_chars, max_crashes, default_max_attempts)
        and interval '0' < least(claim_cap, worker_retention)),
    constraint durations_are_not_negative check (
        interval '0' <= least(default_backoff, max_backoff, completed_retention, cancelled_retention, dead_retention))
);
comment on table drydock.settings is 'The queue''s bounds and defaults, in one row. Change them with UPDATE.';
comment on column drydock.settings.notify is 'Whether new work sends a NOTIFY. Without it workers find the work by polling.';
comment on column drydock.settings.max_claim_bytes is 'A claim stops adding jobs once their payloads reach this size.';
comment on column drydock.settings.max_history is 'How many earlier claims are remembered for each job.';
comment on column drydock.settings.max_crashes is 'A job dies when this many of its claims have lost their heartbeat.';
comment on column drydock.settings.claim_cap is 'A claim older than this fails for good, whatever its heartbeats.';
comment on column drydock.settings.dead_retention is 'Null keeps dead jobs until they are retried or pruned by hand.';
insert into drydock.settings default values;

create sequence drydock.revision_seq;
comment on sequence drydock.revision_seq is 'Revisions of operator state. One sequence, so that none is ever reused.';

create table drydock.worker_functions (
    function_name text primary key,
    enabled boolean not null default true,
    revision bigint not null default 0,
    changed_by text,
    changed_at timestamptz,
    reason text,
    created_at timestamptz not null default now()
);
comment on table drydock.worker_functions is
    'One row per deployable unit. Its workers claim only while it is enabled. A plain UPDATE fences as the setter does.';

create table drydock.function_versions (
    function_name text not null,
    version text not null,
    retired boolean not null default false,
    retired_at timestamptz,
    share double precision constraint share_is_a_fraction check (share between 0 and 1),
    kinds text[] not null default '{}',
    queues text[] not null default '{}',
    last_started_at timestamptz,
    revision bigint not null default 0,
    changed_by text,
    changed_at timestamptz,
    reason text,
    created_at timestamptz not null default now(),
    primary key (function_name, version)
);
comment on table drydock.function_versions is
    'Every version label ever registered or named, with the kinds and queues it last registered. Never pruned.';
comment on column drydock.function_versions.retired_at is 'No claim by this version has a later claimed_at.';
comment on column drydock.function_versions.share is 'A canary''s fraction of the function''s claims. Null is unrestricted.';

create table drydock.queues (
    queue text primary key,
    paused boolean not null default false,
    revision bigint not null default 0,
    changed_by text,
    changed_at timestamptz,
    reason text
);
comment on table drydock.queues is 'Operator state of queues. A queue needs no row here to take or run jobs.';

create table drydock.worker (
    id uuid primary key,
    name text not null,
    function_name text not null,
    version text not null,
    queues text[] not null,
    kinds text[] not null,
    host text,
    pid integer,
    lease interval not null,
    started_at timestamptz not null default clock_timestamp(),
    heartbeat_at timestamptz not null default clock_timestamp(),
    listening boolean,
    deprecated_at timestamptz,
    stopped_at timestamptz
) with (fillfactor = 50);
create index worker_by_function on drydock.worker (function_name, stopped_at);
comment on table drydock.worker is 'One row per boot of a worker process. Read it through the view drydock.workers.';

create table drydock.start_reservation (
    function_name text primary key,
    reserved_at timestamptz not null,
    starts integer not null
);
comment on table drydock.start_reservation is 'The worker starts last granted to a function''s supervisors.';

create sequence drydock.job_id_seq;
comment on sequence drydock.job_id_seq is 'Job ids, and places in a group''s order.';
create sequence drydock.token_seq;
comment on sequence drydock.token_seq is 'Tokens of claims and of shard ownership.';

-- No foreign key, check constraint or trigger: each would be paid for by every enqueue, claim and acknowledgement.
create table drydock.live_job (
    id bigint not null default nextval('drydock.job_id_seq'),
    run_at timestamptz not null,
    enqueued_at timestamptz not null default statement_timestamp(),
    priority integer not null,
    max_attempts integer not null,
    payload_bytes integer not null,
    revision integer not null default 1,
    attempt integer not null default 0,
    claim_number integer not null default 0,
    failures integer not null default 0,
    crashes integer not null default 0,
    interruptions integer not null default 0,
    state text collate "C" not null,
    queue text collate "C" not null,
    kind text collate "C" not null,
    token bigint,
    lease_expires_at timestamptz,
    claimed_at timestamptz,
    worker_id uuid,
    claimed_by text,
    claimed_function text,
    claimed_version text,
    payload json not null,
    cancel_requested_at timestamptz,
    wake_requested boolean,
    delayed_as text,
    reason text,
    last_error text,
    backoff interval,
    retention interval,
    tags text[],
    traceparent text,
    tracestate text,
    dedup_key text collate "C",
    workflow_run text collate "C",
    stage text collate "C",
    group_key text collate "C",
    group_position bigint,
    concurrency_key text collate "C",
    fairness_key text collate "C",
    rate_key text collate "C",
    rate_cost double precision,
    gate text collate "C",
    parent_id bigint,
    children integer,
    shard_id bigint,
    primary key (id)
) with (autovacuum_vacuum_scale_factor = 0.05, autovacuum_vacuum_threshold = 5000, autovacuum_vacuum_cost_delay = 1);
comment on table drydock.live_job is 'Jobs that have not finished. Read them through the view drydock.jobs.';
comment on column drydock.live_job.state is
    'Where the job is kept: ready, scheduled, running, grouped (behind its group), throttled (at a gate), '
    'waiting (for its children) or held (in a shard).';
comment on column drydock.live_job.token is 'Set exactly while the job runs.';
comment on column drydock.live_job.payload is
    'json, not jsonb, so that the text comes back as it was given. Past about 2 kB it spills to the TOAST table.';
comment on column drydock.live_job.delayed_as is 'The status to show until run_at, if not "scheduled".';
comment on column drydock.live_job.group_position is
    '0 once the job''s turn has come and it holds the group; null while it waits for its children.';
comment on column drydock.live_job.gate is 'The limit that a throttled job waits for.';

-- Apart from the key, a plain job is in one of these at a time.
create index live_job_ready on drydock.live_job (queue, kind, priority, run_at, id) where state = 'ready';
create index live_job_scheduled on drydock.live_job (queue, state, run_at) where state in ('scheduled', 'held');
create index live_job_running on drydock.live_job (worker_id) where state = 'running';

create unique index one_live_job_per_dedup_key on drydock.live_job (dedup_key) where dedup_key is not null;
create unique index one_live_job_per_stage on drydock.live_job (workflow_run, stage) where workflow_run is not null;
create unique index one_holder_per_group on drydock.live_job (group_key, group_position) where group_key is not null;
create index live_job_throttled on drydock.live_job (gate, queue, kind, priority, run_at, id) where gate is not null;
create index live_job_concurrency on drydock.live_job (concurrency_key)
    where concurrency_key is not null and token is not null;
create index live_job_fairness on drydock.live_job (fairness_key) where fairness_key is not null;
create index live_job_children on drydock.live_job (parent_id) where parent_id is not null;
create index live_job_sharded on drydock.live_job (shard_id, run_at, id) where shard_id is not null;

-- Its own columns come first, so that a column added to both tables keeps the rest of their rows aligned.
create table drydock.finished_job (
    finished_at timestamptz not null,
    expires_at timestamptz,
    status text collate "C" not null,
    result json,
    like drydock.live_job,
    primary key (id)
);
create index finished_job_by_age on drydock.finished_job (status, finished_at) where expires_at is null;
create index finished_job_by_expiry on drydock.finished_job (expires_at) where expires_at is not null;
create index finished_job_dead on drydock.finished_job (id) where status = 'dead';
create index finished_job_stages on drydock.finished_job (workflow_run, stage) where workflow_run is not null;
create index finished_job_children on drydock.finished_job (parent_id) where parent_id is not null;
comment on table drydock.finished_job is
    'Completed, cancelled and dead jobs, as they were when they left live_job. Read them through drydock.jobs.';
comment on column drydock.finished_job.expires_at is 'Set when the job has a retention of its own.';

create table drydock.past_claim (
    job_id bigint not null,
    claim_number integer not null,
    attempt integer not null,
    claimed_at timestamptz not null,
    ended_at timestamptz not null,
    worker_id uuid not null,
    claimed_by text not null,
    claimed_function text not null,
    claimed_version text not null,
    queue text collate "C" not null,
    kind text collate "C" not null,
    outcome text not null,
    detail text,
    primary key (job_id, claim_number)
);
create index past_claim_by_age on drydock.past_claim (ended_at);
comment on table drydock.past_claim is
    'Claims that ended other than by completing their job. Read them through the view drydock.attempts.';

create table drydock.child_result (
    parent_id bigint not null,
    child_id bigint not null,
    kind text not null,
    status text not null,
    result json,
    error text,
    primary key (parent_id, child_id)
);
comment on table drydock.child_result is 'How each child ended. Kept as long as its parent, whatever becomes of the child.';

create table drydock.nudge (
    id bigint generated always as identity primary key,
    groups text[],
    gates text[],
    parents bigint[],
    all_gates boolean not null default false
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
comment on table drydock.nudge is
    'Groups, gates and parents that the next claim must look at again. Leaving a note takes no lock, so producers '
    'and acknowledgements never wait for one another.';

create table drydock.limits (
    scope text not null constraint scope_is_known check (scope in ('concurrency', 'rate', 'fairness')),
    key text collate "C" not null,
    declared double precision,
    declared_burst double precision,
    override double precision,
    override_burst double precision,
    path text,
    revision bigint not null default 0,
    changed_by text,
    changed_at timestamptz,
    reason text,
    primary key (scope, key),
    constraint amounts_are_in_range check (
        0 <= least(declared, override) and 0 < least(declared_burst, override_burst, 1)
        and greatest(declared, override, declared_burst, override_burst) <= 1e12),
    constraint only_fairness_has_a_path check ((scope = 'fairness') = (path is not null))
);
comment on table drydock.limits is
    'Limits as code declared them and as operators overrode them: running jobs, or tokens a second. The key '
    '"tenant" also covers "tenant:42", which gets a budget of its own. A fairness cap''s key is its queue.';

create table drydock.rate_bucket (
    gate text collate "C" primary key,
    tokens double precision not null,
    counted_at timestamptz not null
) with (fillfactor = 50);
comment on table drydock.rate_bucket is 'Token buckets. One without a row is full.';

create table drydock.throttled_lane (
    gate text collate "C" not null,
    queue text collate "C" not null,
    kind text collate "C" not null,
    check_at timestamptz not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
create index throttled_lane_by_gate on drydock.throttled_lane (gate);
create index throttled_lane_by_time on drydock.throttled_lane (queue, kind, check_at);
alter table drydock.throttled_lane replica identity full;
comment on table drydock.throttled_lane is
    'Where throttled jobs wait, and when their gate may have room. Rows may repeat, so producers add them without a lock.';

create table drydock.shard (
    id bigint generated always as identity primary key,
    queue text collate "C" not null,
    starts_at timestamptz not null,
    ends_at timestamptz not null,
    closed_at timestamptz,
    owner uuid,
    token bigint,
    lease_expires_at timestamptz,
    constraint window_is_not_empty check (starts_at < ends_at)
);
create index shard_by_queue on drydock.shard (queue, starts_at);
create index shard_by_owner on drydock.shard (owner) where owner is not null;
comment on table drydock.shard is 'Due-time windows of a queue. Read them through the view drydock.shards.';

create table drydock.schedules (
    name text primary key,
    cron text not null,
    timezone text not null,
    job json not null,
    catch_up text not null constraint catch_up_is_known check (catch_up in ('skip', 'latest', 'all')),
    max_catch_up integer not null,
    grace interval not null,
    cursor_at timestamptz not null default clock_timestamp(),
    next_at timestamptz,
    paused boolean not null default false,
    revision bigint not null default 0,
    changed_by text,
    changed_at timestamptz,
    reason text
);
comment on table drydock.schedules is 'Cron schedules. Every instant up to cursor_at has been fired or skipped.';

create table drydock.schedule_ticks (
    schedule text not null references drydock.schedules on delete cascade on update cascade,
    instant timestamptz not null,
    job_id bigint,
    skipped integer not null,
    constraint one_tick_per_instant primary key (schedule, instant)
);
comment on table drydock.schedule_ticks is
    'A schedule''s last 1,000 ticks: the job made, or how many instants up to this one were skipped.';

create table drydock.maintenance (
    task text primary key,
    due_at timestamptz not null default '-infinity'
) with (fillfactor = 10);
comment on table drydock.maintenance is 'When each sweep is next due, so that a fleet of any size runs it once.';
insert into drydock.maintenance (task) values ('rescue'), ('prune'), ('tidy');

create type drydock.lane as (queue text, kind text, low double precision, high double precision, fairness_path text);
comment on type drydock.lane is 'Internal. A queue and kind that a worker may claim, and its canary range there.';

create type drydock.claim_cursor as (priority integer, run_at timestamptz, id bigint, rescan_at timestamptz);
comment on type drydock.claim_cursor is 'Internal. Where a worker''s last claim stopped.';

create type drydock.job_spec as (
    kind text,
    payload json,
    queue text,
    priority integer,
    run_at timestamptz,
    delay interval,
    max_attempts integer,
    backoff interval,
    retention interval,
    tags text[],
    traceparent text,
    tracestate text,
    dedup_key text,
    on_duplicate text,
    workflow_run text,
    stage text,
    group_key text,
    concurrency_key text,
    rate_key text,
    rate_cost double precision,
    parent integer
);
comment on type drydock.job_spec is 'The keys of one job given to enqueue_many.';
