create schema drydock_ops;

comment on schema drydock_ops is 'Drydock''s migration ledger and run journal.';

create table drydock_ops.schema_version (
    only_row boolean primary key default true constraint schema_version_has_one_row check (only_row),
    version integer not null,
    oldest_client integer not null
);

insert into drydock_ops.schema_version (version, oldest_client) values (1, 1);

create table drydock_ops.migrations (
    series text not null,
    version text not null constraint migration_version_is_numbers check (version ~ '^[0-9]+([.][0-9]+)*$'),
    file text not null,
    checksum text not null,
    source text not null,
    state text not null
        constraint migration_state_is_known check (state in ('applying', 'applied', 'baselined', 'reverting')),
    progress jsonb,
    applied_by text not null,
    applied_at timestamptz not null default clock_timestamp(),
    position bigint generated always as identity,
    primary key (series, version),
    constraint only_unfinished_migrations_have_progress
        check ((progress is not null) = (state in ('applying', 'reverting')))
);

comment on table drydock_ops.migrations is 'One row for each migration file that was applied, wholly or in part.';
comment on column drydock_ops.migrations.series is 'Which folder: each has a history of its own.';
comment on column drydock_ops.migrations.checksum is 'The algorithm''s name, a colon, and the digest.';
comment on column drydock_ops.migrations.source is 'The text as applied, passwords masked, to show an edit as a diff.';
comment on column drydock_ops.migrations.progress is 'How far a file that runs step by step has come.';

create table drydock_ops.expected_objects (
    schema_name text not null,
    object text not null,
    definition text not null,
    primary key (schema_name, object)
);

comment on table drydock_ops.expected_objects is 'What Drydock''s own SQL built here, to tell drift from.';

create table drydock_ops.objects_before_upgrade (like drydock_ops.expected_objects including indexes);

comment on table drydock_ops.objects_before_upgrade is 'Empty, except inside the transaction of an upgrade.';
