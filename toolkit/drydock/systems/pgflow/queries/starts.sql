-- Starts that may be under way behind a fence. pgflow keeps only the time of its last request, and a quick start can
-- overtake a slow one, so a registration answers it only if every request that there was time for has one.
-- dd_quiet gives, for some functions, a time at which no start was under way.
, start (function_name, what, since, until) as (
    select function_name, doubt.*
    from fence
        left join lateral (
            select left(worker_id::text, 8) as name, started_at, to_jsonb(registration) ->> 'pgflow_version' as library
            from (select * from pgflow.workers where workers.function_name = fence.function_name
                order by started_at desc limit 1) as registration
        ) as latest on true,
        greatest(created_at, (:'dd_quiet'::jsonb ->> function_name)::timestamptz) as quiet_at,
        lateral (
            select format('%s was invoked', function_name), last_invoked_at, last_invoked_at + longest_start
            where (latest.started_at >= last_invoked_at and last_invoked_at < quiet_at + debounce * (
                select count(*) from worker where worker.function_name = fence.function_name and started_at >= quiet_at
            )) is not true
            union all
            -- A worker stamps the row before it compiles its flow and registers, whoever sent the request.
            select format('a worker of %s began to start', function_name), updated_at, updated_at + longest_start
            where updated_at > greatest(created_at, latest.started_at)
            union all
            -- Whatever started one worker behind the fence may start the next.
            select format('another may follow worker %s of %s, which registered', name, function_name),
                started_at, started_at + round_trip
        ) as doubt (what, since, until)
    where not enabled and now() < until
        -- From 0.18 a worker registers through a handshake, which the fence has dismissed.
        and (is_process or (string_to_array(substring(library from '^[0-9]+[.][0-9]+'), '.')::int[] >= '{0,18}') is not true)
)
