"""What commands inherit. The other database is never connected to, so it need not exist."""

import socket
import sys

import pytest

from drydock.db.errors import ConfigurationError
from drydock.engine.language.problems import RunbookError
from drydock.engine.language.project import CommandEnvironment, load_environment
from drydock.engine.planning.lint import lint
from drydock.engine.steps.inherited import stray_variables
from tests.support.runs import write_runbook
from tests.support.waiting import scalar

STAGING = "postgresql://deploy@staging.invalid:5432/app"
PRODUCTION = {"DATABASE_URL": "postgresql+asyncpg://app:hunter2@/production?host=/nonexistent"}
RUNBOOK = """
    steps:
      - shell:
          command: echo "$DATABASE_URL|$PGDATABASE|$TIER" > got; echo "$API_TOKEN"; test -e fine
          undo: echo "$DATABASE_URL|$PGDATABASE|$TIER" > got
"""


@pytest.mark.parametrize(
    ("name", "value", "is_stray"),
    [
        ("DATABASE_URL", "postgres://other:pw@STAGING.invalid:5432/app?pgbouncer=true&unheard=1", False),
        ("DATABASE_URL", "postgresql://staging.invalid/other", True),
        ("DATABASE_URL", "postgresql://staging.invalid:5433/app", True),
        ("DATABASE_URL", "host=production.invalid dbname=app", True),
        ("DATABASE_URL", "postgresql://a:p@ss@staging.invalid/app", True),
        ("DATABASE_URL", "sqlite:///app.db", False),
        ("REPORTS", "jdbc:postgresql://production.invalid/app", True),
        ("PRODUCTION_DSN", "postgresql://production.invalid/app", False),
        ("PGHOST", "production.invalid", True),
        ("PGHOST", "staging.invalid", False),
        ("PGHOSTADDR", "192.0.2.1", True),
        ("PGPORT", "5433", True),
        ("PGDATABASE", "other", True),
        ("PGDATABASE", "app", False),
        ("PGSERVICE", "production", True),
        ("PGSERVICE", "staging", False),
        ("DB_HOST", "production.invalid", True),
        ("PGUSER", "other", False),
    ],
)
def test_which_variables_lead_elsewhere(monkeypatch, tmp_path, name, value, is_stray):
    services = "".join(f"[{each}]\nhost={each}.invalid\ndbname=app\n" for each in ("staging", "production"))
    (tmp_path / "services").write_text(services)
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    monkeypatch.setenv(name, value)
    environment = CommandEnvironment("staging", other_connections=["PRODUCTION_DSN", "DATABASE_URL"])
    assert (name in dict(stray_variables(STAGING, environment))) == is_stray


@pytest.mark.parametrize(
    ("own", "inherited", "is_same"),
    [
        ("/app", "other@localhost/app", True),
        ("/app?host=/var/run/postgresql", "127.0.0.1:5432/app", True),
        ("/app?host=/tmp", "0.0.0.0/app", True),
        ("[::1]/app", f"{socket.gethostname()}/app", True),
        ("/app", "localhost:5433/app", False),
        ("/app?host=/cloudsql/shop:eu:staging", "/app?host=/cloudsql/shop:eu:production", False),
        ("ep-a-1.eu.aws.neon.tech/app", "ep-a-1-pooler.eu.aws.neon.tech/app", True),
        ("ep-a-1.eu.aws.neon.tech/app", "ep-b-2-pooler.eu.aws.neon.tech/app", False),
        ("postgres@db.abc.supabase.co/postgres", "postgres.abc@aws-0-eu.pooler.supabase.com:6543/postgres", True),
        ("postgres@db.abc.supabase.co/postgres", "postgres.xyz@aws-0-eu.pooler.supabase.com:6543/postgres", False),
        ("a.abc@eu.pooler.supabase.com/postgres", "b.abc@eu.pooler.supabase.com:6543/postgres", True),
        ("a.abc@eu.pooler.supabase.com/postgres", "a.xyz@eu.pooler.supabase.com/postgres", False),
    ],
)
def test_one_database_has_several_spellings(monkeypatch, own, inherited, is_same):
    for name in ("PGHOST", "PGPORT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("DATABASE_URL", f"postgresql://{inherited}")
    assert ("DATABASE_URL" not in dict(stray_variables(f"postgresql://{own}", CommandEnvironment()))) == is_same


@pytest.fixture
def project(dsn, tmp_path):
    def write(env="{}"):
        (tmp_path / "drydock.yml").write_text(f"environments:\n  staging:\n    dsn: '{dsn}'\n    env: {env}\n")

    write_runbook(tmp_path, RUNBOOK)
    return write


def test_a_run_is_refused_before_anything_happens_unless_it_has_no_command(cli, conn, project, tmp_path):
    project()
    for option in ("--yes", "--dry-run"):
        said = cli("run", "book.yaml", "--env", "staging", option, env=PRODUCTION, expect=2).stderr
        assert "DATABASE_URL leads to database production" in said
        assert "hunter2" not in said
    assert scalar(conn, "select count(*) from drydock_ops.runs") == 0
    cli("run", "recover-stuck-jobs", "--env", "staging", "--yes", env=PRODUCTION)


def test_env_settles_it_and_holds_when_the_run_goes_on_without_the_option(cli, dsn, conn, project, tmp_path):
    project('{DATABASE_URL: "${DRYDOCK_DSN}", PGDATABASE: null, TIER: two, API_TOKEN: opensesame}')
    shell = PRODUCTION | {"PGDATABASE": "production"}

    def got():
        url, *rest = (tmp_path / "got").read_text().strip().split("|")
        (tmp_path / "got").unlink()
        return conn.info.dbname in url, *rest

    cli("run", "book.yaml", "--env", "staging", "--yes", env=shell, expect=1)
    assert got() == (True, "", "two")
    cli("resume", "--yes", env=shell, expect=1)
    assert got() == (True, "", "two")
    journal = "select concat(array(select e from drydock_ops.events e), array(select s from drydock_ops.steps s))"
    assert "opensesame" not in scalar(conn, journal)
    assert "REPORTS leads to" in cli("abort", "--yes", env={"REPORTS": PRODUCTION["DATABASE_URL"]}, expect=2).stderr
    (tmp_path / "drydock.yml").rename(tmp_path / "away")
    assert "TIER, API_TOKEN from the environment staging" in cli("resume", "--yes", env=shell, expect=2).stderr
    (tmp_path / "away").rename(tmp_path / "drydock.yml")
    cli("abort", "--yes", env=shell)
    assert got() == (True, "", "two")


def test_two_project_files_in_one_folder_are_refused(tmp_path):
    for name in ("drydock.yaml", "drydock.yml"):
        (tmp_path / name).write_text("environments: {staging: {dsn: dbname=app}}")
    with pytest.raises(ConfigurationError, match=r"both drydock\.yaml and drydock\.yml"):
        load_environment("staging", tmp_path)


@pytest.mark.parametrize("name", ["DSN", "RUN", "STEP", "ATTEMPT", "VALUE_1", "DATABASE", "DATABASES"])
def test_neither_the_project_nor_a_step_sets_a_variable_of_the_run(tmp_path, name):
    env = f"env: {{DRYDOCK_{name}: x}}"
    (tmp_path / "drydock.yaml").write_text(f"environments: {{staging: {{dsn: dbname=app, {env}}}}}")
    with pytest.raises(RunbookError, match="from the run itself"):
        load_environment("staging", tmp_path)
    assert "from the run itself" in str(lint(write_runbook(tmp_path, f"steps: [shell: {{command: make, {env}}}]")))


def test_a_command_reads_the_project_file_once(dsn, cli, tmp_path):
    (tmp_path / "drydock.yaml").write_text(f"environments: {{staging: {{dsn: '{dsn}'}}}}")
    write_runbook(tmp_path, "steps: [shell: 'true']")
    watched = (
        "import sys; from drydock.cli.main import main\n"
        "sys.addaudithook(lambda event, args: event == 'open' and 'drydock.yaml' in str(args[0]) and print('READ'))\n"
        "main()"
    )
    process = cli.spawn([sys.executable, "-c", watched, "run", "book.yaml", "--env", "staging", "--yes"])
    assert (process.wait(), process.output.count("READ")) == (0, 1), process.output
