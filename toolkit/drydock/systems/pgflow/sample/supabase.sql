-- Stand-ins for the parts of Supabase that pgflow calls. They only write to tables: pgflow schedules a telemetry
-- report, which must never leave the machine.

create schema net;
create table net.requests (
    id bigint generated always as identity primary key,
    url text, body jsonb, params jsonb, headers jsonb,
    created_at timestamptz not null default clock_timestamp()
);
create function net.http_post(
    url text, body jsonb default '{}', params jsonb default '{}', headers jsonb default '{}',
    timeout_milliseconds integer default 5000
) returns bigint language sql as $$
    insert into net.requests (url, body, params, headers) values ($1, $2, $3, $4) returning id
$$;

create schema vault;
create table vault.decrypted_secrets (name text primary key, decrypted_secret text);
insert into vault.decrypted_secrets values ('supabase_project_id', 'stand-in'), ('pgflow_auth_secret', 'stand-in');

create schema realtime;
create function realtime.send(payload jsonb, event text, topic text, private boolean default true)
returns void language sql as '';

create schema cron;
create table cron.job (
    jobid bigint generated always as identity primary key,
    schedule text not null, command text not null,
    database text not null default current_database(), username text not null default current_user,
    active boolean not null default true, jobname text unique
);
create table cron.job_run_details (
    jobid bigint, runid bigint generated always as identity primary key,
    command text, status text, return_message text, start_time timestamptz, end_time timestamptz
);
create function cron.schedule_in_database(
    job_name text, schedule text, command text, database text, username text default null, active boolean default true
) returns bigint language sql as $$
    insert into cron.job (jobname, schedule, command, database, username, active)
    values ($1, $2, $3, $4, coalesce($5, current_user), $6)
    on conflict (jobname) do update set schedule = $2, command = $3, active = $6
    returning jobid
$$;
create function cron.schedule(job_name text, schedule text, command text) returns bigint language sql as $$
    select cron.schedule_in_database($1, $2, $3, current_database())
$$;
create function cron.unschedule(job_name text) returns boolean language plpgsql as $$
begin
    delete from cron.job where jobname = job_name;
    if not found then
        raise exception 'no job named %', job_name;
    end if;
    return true;
end
$$;
create function cron.unschedule(job_id bigint) returns boolean language sql as $$
    delete from cron.job where jobid = $1 returning true
$$;
