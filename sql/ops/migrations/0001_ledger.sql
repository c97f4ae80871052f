create schema drydock_ops;

create table drydock_ops.schema_version (
    only_row boolean primary key default true constraint schema_version_has_one_row check (only_row),
    version integer not null,
    oldest_client integer not null
);

insert into drydock_ops.schema_version (version, oldest_client) values (1, 1);
