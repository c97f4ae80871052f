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
    copies: {reference/actions.md: manual/reference/actions.md}

# An entry with a * stands for the pages that match it and that no other entry names.
nav:
  - Home: index.md
  - Start:
      - manual/quick-start.md
      - manual/glossary.md
  - How-to:
      - Rollouts and on call:
          - manual/how-to/roll-out.md
          - manual/how-to/recover-a-run.md
          - manual/how-to/work-as-a-team.md
          - manual/how-to/many-databases.md
          - manual/how-to/platforms.md
          - manual/how-to/monitor.md
          - manual/how-to/verify.md
          - manual/how-to/find-and-retry-jobs.md
      - Your own runbooks:
          - manual/how-to/write-a-runbook.md
          - manual/how-to/rehearse.md
          - manual/how-to/render.md
          - manual/how-to/add-an-action.md
      - Other queues:
          - manual/how-to/existing-queue.md
          - manual/how-to/procrastinate.md
          - manual/how-to/pgqueuer.md
          - manual/how-to/oban.md
          - manual/how-to/pg-boss.md
          - manual/how-to/graphile-worker.md
          - manual/how-to/pgflow.md
          - manual/how-to/own-queue.md
          - manual/how-to/write-a-target.md
      - Migrations:
          - manual/how-to/migrate.md
          - manual/how-to/adopt-migrations.md
          - manual/how-to/alembic-and-django.md
          - manual/how-to/test-migrations.md
          - manual/how-to/upgrade-drydock.md
      - Drydock's queue:
          - manual/how-to/enqueue.md
          - manual/how-to/write-handlers.md
          - manual/how-to/run-workers.md
          - manual/how-to/avoid-duplicates.md
          - manual/how-to/order-and-limit.md
          - manual/how-to/trees.md
          - manual/how-to/schedules-and-shards.md
          - manual/how-to/test-an-app.md
          - manual/how-to/django.md
          - manual/how-to/fastapi.md
      - manual/how-to/*
  - Procedures:
      - procedures/*
  - Explanation:
      - manual/explanation/rollouts.md
      - manual/explanation/guarantees.md
      - manual/explanation/gate.md
      - manual/explanation/pgflow.md
      - manual/explanation/rehearsal.md
      - manual/explanation/migrations.md
      - manual/explanation/queue.md
      - manual/explanation/fault-tests.md
      - manual/explanation/*
  - Reference:
      - Runbooks:
          - manual/reference/shipped-runbooks.md
          - manual/reference/runbook-files.md
          - reference/actions.md
          - manual/reference/runs.md
          - manual/reference/project-file.md
          - manual/reference/rehearsal.md
          - manual/reference/rendering.md
          - manual/reference/engine-api.md
      - Operations:
          - manual/reference/command-line.md
          - reference/commands.md
          - manual/reference/connections.md
          - manual/reference/job-commands.md
          - manual/reference/monitoring.md
          - manual/reference/migration-files.md
          - manual/reference/migration-checks.md
          - manual/reference/schemas.md
          - manual/reference/limits.md
      - Other queues:
          - manual/reference/other-queues.md
          - manual/reference/pgflow.md
          - manual/reference/target-files.md
          - manual/reference/targets.md
      - Drydock's queue:
          - manual/reference/client.md
          - manual/reference/handlers.md
          - manual/reference/worker.md
          - manual/reference/queue-settings.md
          - manual/reference/testing.md
          - manual/reference/django.md
          - manual/reference/sql-protocol.md
          - reference/sql.md
      - manual/reference/*
  - Project:
      - manual/performance.md
      - manual/changelog.md
      - manual/contributing.md
