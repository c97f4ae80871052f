update drydock.schema_version set version = 2;

alter table drydock.worker add column concurrency integer;
comment on column drydock.worker.concurrency is 'How many jobs it runs at once, if it has said.';
drop function if exists drydock.register_worker(uuid, text, text, text, text[], text[], interval, text, integer);

-- Only a call that began before this upgrade still draws from it, and dropping it could deadlock with that call.
comment on sequence drydock.token_seq is 'Not used. Tokens are random.';
drop function if exists drydock.release_unheld(uuid, bigint[], timestamptz);

alter table drydock.live_job add column updated_at timestamptz, add column postponements integer;
alter table drydock.finished_job add column updated_at timestamptz, add column postponements integer;
comment on column drydock.live_job.updated_at is 'The last change that has no time of its own, as an enqueue or a claim has.';
comment on column drydock.live_job.postponements is 'How many of its attempts ended in retry_later. Null is none.';

alter table drydock.worker add column trouble text;
comment on column drydock.worker.trouble is 'Why it has stopped claiming of its own accord, while it has.';

alter table drydock.live_job add column waits_for bigint;
alter table drydock.finished_job add column waits_for bigint;
comment on column drydock.live_job.waits_for is
    'The job of the same stage that was still running when this one was enqueued. 0 once this one was itself taken out.';
create table drydock.stopping_stage (
    workflow_run text collate "C" not null,
    stage text collate "C" not null,
    job_id bigint not null,
    primary key (workflow_run, stage)
);
comment on table drydock.stopping_stage is 'For each stage, the last job that was taken out of it while it ran.';

alter table drydock.maintenance add column resume_after text collate "C";
comment on column drydock.maintenance.resume_after is 'The last key that a sweep has looked at, while it is part of the way through.';
drop function if exists drydock._tidy(integer);
drop function if exists drydock.due_schedules();
drop function if exists drydock._check_specs, drydock._parse_specs, drydock._insert_jobs, drydock._enqueue_keyed,
    drydock._enqueue_in_key_order, drydock._enqueue_deduplicated, drydock._enqueue_stage, drydock._remove_stages;
drop function if exists drydock.list_jobs(text, text, text[], text[], text, text, bigint, bigint[], bigint, integer);

-- Here and not in a table of its own, since every enqueue reads this row anyway.
alter table drydock.settings add column queue_max_attempts jsonb not null default '{}'
    constraint queue_attempts_are_counts check (jsonb_typeof(queue_max_attempts) = 'object'
        and not queue_max_attempts @? 'strict $.* ? (@.type() != "number" || @ < 1 || @ > 2147483647 || @.floor() != @)');
comment on column drydock.settings.queue_max_attempts is 'By queue, what takes the place of default_max_attempts.';

create table drydock.renewal (
    job_id bigint not null,
    token bigint not null,
    expires_at timestamptz not null,
    is_recalled boolean not null default false,
    primary key (job_id, token)
) with (fillfactor = 50);
comment on table drydock.renewal is
    'The leases that have been extended. They are kept apart because a handler''s transaction above READ COMMITTED could '
    'not finish a job whose row had been written since its snapshot.';
comment on column drydock.renewal.is_recalled is 'Its worker has been asked to stop the handler and hand the job back.';
comment on column drydock.live_job.lease_expires_at is 'As the claim set it. The view drydock.jobs counts renewals too.';

-- These have new names. A claim that waits for this upgrade reaches them only through functions that it then finds replaced.
drop function if exists drydock._record_claims;
drop function if exists drydock._pick, drydock._promote, drydock._pull_throttled, drydock._park_out_of_turn;

-- These gain results, or arguments with defaults, so a call that waits for this upgrade can still use them.
drop function if exists drydock._rescan, drydock._settle, drydock._settle_if_free, drydock._claim_jobs, drydock._admit, drydock._start;
create index queues_paused on drydock.queues (queue) where paused;
