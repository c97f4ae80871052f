-- What a rehearsal of expand-contract applies: it renames a column of a small table.
create table sample_users (id bigint primary key, name text);
insert into sample_users select n, 'user ' || n from generate_series(1, 30) n;

alter table sample_users add column full_name text;
