-- drydock_ops.drift holds the rule. The engine calls it through find_drift, which adds each object's remedy.
-- name: have_no_drift
-- about: Objects that are not as they were installed
-- none: No drift.
-- fail: Drift in {total:object}.
-- each: {object}
select object, expected, found from unnest(array['drydock_ops', 'drydock']) as name, drydock_ops.drift(name)

-- A retired worker of a disabled function would wait for ever, unless it is told to exit.
-- name: deprecate_retired
-- if: retired
