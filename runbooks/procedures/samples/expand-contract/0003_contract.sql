-- drydock:contract versions=v1
-- drydock:require select bool_and(full_name = name) from sample_users
alter table sample_users drop column name;
