INHERIT: toolkit/drydock/render/site/theme.yml
site_name: Drydock
site_description: Verified, resumable runbooks and migrations for PostgreSQL job queues.
docs_dir: runbooks
strict: true
validation:
  anchors: warn
  omitted_files: warn
plugins:
  drydock:
    folder: runbooks/procedures
    cli: drydock.cli.main:build_app

# An entry with a * stands for the pages that match it and no longer entry.
nav:
  - Home: index.md
  - Start:
      - manual/quick-start*
      - manual/concepts*
      - manual/guarantees*
      - manual/fault-tests*
  - Procedures:
      - manual/choosing*
      - procedures/*
  - Runbooks:
      - manual/writing-runbooks*
      - manual/recovery*
      - manual/rehearsal*
      - manual/rendering*
      - manual/monitoring*
      - manual/verify*
      - manual/platforms*
      - manual/pgflow*
      - manual/targets*
      - manual/extending*
  - Migrations:
      - manual/migrations*
      - manual/upgrading*
  - The queue:
      - manual/*
  - Reference:
      - reference/*
      - manual/contributing*
      - manual/changelog*
