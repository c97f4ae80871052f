create or replace function drydock._replace_twins(specs drydock.job_spec[], ids bigint[], places integer[], twins bigint[])
returns void
language plpgsql as $$
declare
    heirs integer[];
    revisions integer[];
    positions bigint[];
    staged bigint[];
    deduplicated bigint[];
    twin record;
begin
    -- Of several jobs that replace one twin only the last is stored, but each counts as a revision.
    for twin in
        select h.*, locked.revision from (
            select t.id, max(t.place) as place, count(*)::integer as times from unnest(places, twins) t (place, id) group by 1
        ) h left join lateral (
            select j.revision from drydock.live_job j
            where j.id = h.id and (j.stage is not null or j.dedup_key is not null and j.token is null) for update skip locked
        ) locked on true
    loop
        if twin.revision is null then
            raise exception using errcode = 'DD002', message = twin.id;
        end if;
        heirs := array_append(heirs, twin.place);
        -- Under its twin's older id it would overtake the jobs of its group that were enqueued since.
        positions := array_append(positions, ids[twin.place]);
        if (specs[twin.place]).dedup_key is null then
            staged := array_append(staged, twin.id);
            revisions := array_append(revisions, 1);
        else
            deduplicated := array_append(deduplicated, twin.id);
            revisions := array_append(revisions, twin.revision + twin.times);
            ids[twin.place] := twin.id;
        end if;
    end loop;
    if staged is not null then
        perform drydock._take_out_of_runs(staged);
    end if;
    if deduplicated is not null then
        perform drydock._delete_waiting_jobs(deduplicated);
    end if;
    if not drydock._insert_jobs(specs, ids, null, heirs, revisions, positions) then
        raise exception using errcode = 'DD002', message = 0;
    end if;
end $$;
comment on function drydock._replace_twins is
    'Puts the jobs at these places in the stead of their live twins, and waits for no key, since the twins hold them. '
    'Raises DD002 if a twin is busy or has changed.';

create or replace function drydock._take_keys(specs drydock.job_spec[], inout ids bigint[], inout outcomes text[])
language plpgsql as $$
declare
    drawn bigint[] := ids;
    job record;
    holder bigint;
    fresh integer[];
    replacing integer[];
    twins bigint[];
    has_stages boolean;
    finished bigint[];
begin
    -- An insert waits for an uncommitted twin. In key order, two batches cannot each wait for the other.
    for job in
        select k.*, coalesce(by_key.id, by_stage.id) as twin, by_key.token is not null as is_running, ended.id as retriable
        from (
            select g.*, lag(g.place) over (partition by g.dedup_key, g.workflow_run, g.stage order by g.place) is null as is_first
            from (
                select s.ordinality::integer as place, s.dedup_key collate "C", s.workflow_run collate "C", s.stage collate "C",
                    s.on_duplicate
                from unnest(specs) with ordinality s where coalesce(s.dedup_key, s.stage) is not null
            ) g
        ) k left join lateral (
            select j.id, j.token from drydock.live_job j where j.dedup_key = k.dedup_key and k.dedup_key is not null offset 0
        ) by_key on true left join lateral (
            select j.id from drydock.live_job j
            where j.workflow_run = k.workflow_run and j.stage = k.stage and k.stage is not null offset 0
        ) by_stage on true left join lateral (
            select f.id from drydock.finished_job f
            where f.workflow_run = k.workflow_run and f.stage = k.stage and k.stage is not null and f.status <> 'completed' limit 1
        ) ended on true
        order by k.dedup_key, k.workflow_run, k.stage, k.place
    loop
        -- A retry takes stages in any order, so the insert must not wait for one.
        if job.retriable is not null then
            if cardinality(specs) > 1 then
                ids := null;
                return;
            end if;
            perform drydock._try_lock_jobs(array[job.retriable]);
        end if;
        if job.is_first then
            holder := coalesce(job.twin, ids[job.place]);
        end if;
        if job.is_first and job.twin is null then
            fresh := array_append(fresh, job.place);
        elsif job.stage is not null or job.on_duplicate = 'replace' and not job.is_running then
            replacing := array_append(replacing, job.place);
            twins := array_append(twins, holder);
            outcomes[job.place] := 'replaced';
        else
            outcomes[job.place] := case when job.on_duplicate = 'replace' then 'refused' else 'ignored' end;
        end if;
        if job.stage is null then
            ids[job.place] := holder;
        else
            has_stages := true;
        end if;
    end loop;
    if fresh is not null and not drydock._insert_jobs(specs, drawn, places => fresh) then
        ids := null;
        return;
    end if;
    if replacing is not null then
        perform drydock._replace_twins(specs, drawn, replacing, twins);
    end if;
    if has_stages then
        -- Only now that the stages are held: until then a twin could be enqueued, run and finish.
        for job in
            select * from (
                select s.ordinality::integer as place,
                    array(select f.id from drydock.finished_job f where f.workflow_run = s.workflow_run and f.stage = s.stage) as finished,
                    (select t.job_id from drydock.stopping_stage t where t.workflow_run = s.workflow_run and t.stage = s.stage) as stopping
                from unnest(specs) with ordinality s where s.stage is not null offset 0
            ) past where past.finished <> '{}' or past.stopping is not null
        loop
            if job.finished <> '{}' then
                finished := finished || job.finished;
                outcomes[job.place] := 'replaced';
            end if;
            if job.stopping is not null then
                update drydock.live_job j set waits_for = job.stopping where j.id = ids[job.place];
            end if;
        end loop;
        if finished is not null then
            perform drydock._try_lock_jobs(finished);
            perform drydock._delete_jobs(array(
                select f.id from drydock.finished_job f where f.id = any(finished) and f.stage is not null));
        end if;
    end if;
end $$;
comment on function drydock._take_keys is
    'Enqueues those of the jobs that have a dedup_key or a stage. It takes every free key before it locks any live twin. '
    'Null ids mean that a twin came in between, or could by a retry. Raises DD002 if a twin is busy.';

create or replace function drydock._take_keys_singly(specs drydock.job_spec[], inout ids bigint[], inout outcomes text[])
language plpgsql as $$
declare
    place integer;
    answer record;
begin
    for place in
        select s.ordinality from unnest(specs) with ordinality s where coalesce(s.dedup_key, s.stage) is not null
        order by s.dedup_key collate "C", s.workflow_run collate "C", s.stage collate "C", s.ordinality
    loop
        loop
            answer := drydock._take_keys(array[specs[place]], array[ids[place]], '{inserted}');
            exit when answer.ids is not null;
        end loop;
        ids[place] := answer.ids[1];
        outcomes[place] := answer.outcomes[1];
    end loop;
end $$;
comment on function drydock._take_keys_singly is '_take_keys for one job at a time, in key order, which gets through any crowd.';

create or replace function drydock._enqueue_keyed(
    specs drydock.job_spec[], keys integer, replaces boolean, inout ids bigint[], out outcomes text[])
language plpgsql as $$
declare
    answer record;
begin
    outcomes := array_fill('inserted'::text, array[cardinality(specs)]);
    if keys > 1 then
        begin
            answer := drydock._take_keys(specs, ids, outcomes);
            if answer.ids is null then
                raise sqlstate 'DD002';
            end if;
            ids := answer.ids;
            outcomes := answer.outcomes;
            return;
        exception when sqlstate 'DD002' then
            -- The keys are given up, since one that was missed could not be waited for in order.
        end;
    end if;
    -- Ignoring a duplicate locks no job, so it needs no subtransaction, many of which would slow the whole server.
    if replaces is not true then
        select * into ids, outcomes from drydock._take_keys_singly(specs, ids, outcomes);
        return;
    end if;
    loop
        begin
            select * into ids, outcomes from drydock._take_keys_singly(specs, ids, outcomes);
            return;
        exception when sqlstate 'DD002' then
            perform drydock._await_job(sqlerrm::bigint);
        end;
    end loop;
end $$;
comment on function drydock._enqueue_keyed is
    'Enqueues a batch''s keyed jobs: all at once if nobody comes in between, and else singly, starting again whenever a '
    'twin is busy.';
