-- drydock:backfill batch=10 pause=1ms
update sample_users set full_name = name where full_name is null;
