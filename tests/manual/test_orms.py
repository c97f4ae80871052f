"""The manual's commands for Alembic and Django, with the tools themselves."""

import importlib.util
from pathlib import Path

import pytest
from psycopg.conninfo import conninfo_to_dict

from drydock.db.connect import connect
from tests.support.manual import blocks
from tests.support.waiting import scalar, unavailable

PAGE = Path(__file__).parents[2] / "runbooks" / "manual" / "how-to" / "alembic-and-django.md"
ALEMBIC = {
    "alembic.ini": "[alembic]\nscript_location = revisions\npath_separator = os",
    "revisions/env.py": """
from alembic import context
context.configure(dialect_name="postgresql", literal_binds=True, dialect_opts={"paramstyle": "named"})
with context.begin_transaction():
    context.run_migrations()
""",
    "revisions/versions/users.py": """
from alembic import op
import sqlalchemy as sa
revision, down_revision = "ae10", None
def upgrade():
    op.create_table("users", sa.Column("id", sa.Integer, primary_key=True))
""",
    "revisions/versions/email.py": """
from alembic import op
import sqlalchemy as sa
revision, down_revision = "27c6", "ae10"
def upgrade():
    op.add_column("users", sa.Column("email", sa.Text, server_default="100%"))
    with op.get_context().autocommit_block():
        op.create_index("users_email", "users", ["email"], postgresql_concurrently=True)
def downgrade():
    op.drop_column("users", "email")
""",
}
MIGRATION = """
from django.db import migrations, models
class Migration(migrations.Migration):
    dependencies, operations = {}, [migrations.{}]
"""
DJANGO = {
    "shop/__init__.py": "",
    "shop/models.py": "",
    "shop/migrations/__init__.py": "",
    "shop/migrations/0001_users.py": MIGRATION.format(
        [], 'CreateModel("User", [("id", models.AutoField(primary_key=True))])'
    ),
    "shop/migrations/0002_email.py": MIGRATION.format(
        [("shop", "0001_users")], 'AddField("User", "email", models.EmailField(default="", unique=True))'
    ),
    "shop/migrations/0003_fill.py": MIGRATION.format([("shop", "0002_email")], "RunPython(print)"),
}
MANAGE = """
from django.conf import settings
from django.core.management import execute_from_command_line
settings.configure(INSTALLED_APPS=["shop"], DATABASES={{"default": {}}})
execute_from_command_line()
"""


@pytest.fixture
def follow(cli, empty_dsn):
    def run(tool, files, before, after):
        if not importlib.util.find_spec(tool):
            unavailable(f"{tool} is not installed")
        for name, text in files.items():
            (cli.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (cli.folder / name).write_text(text)
        shown = blocks(PAGE, "sh")[tool == "django"].text
        process = cli.spawn(["bash", "-ec", f"mkdir db\n{before}\n{shown}{after}"])
        assert process.wait() == 0, process.output

    return run


def test_alembic(follow, cli, empty_dsn):
    follow("alembic", ALEMBIC, "alembic upgrade ae10 --sql > db/0001_users.sql", "")
    state = "select version_num || ' ' || (to_regclass('users_email') is not null) from alembic_version"
    with connect(empty_dsn) as conn:
        assert scalar(conn, state) == "27c6 true"
        cli("migrate", "down", "db")
        assert scalar(conn, state) == "ae10 false"


def test_django(follow, cli, empty_dsn):
    options = conninfo_to_dict(empty_dsn)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
    files = DJANGO | {"manage.py": MANAGE.format(database)}
    follow(
        "django", files, "python manage.py migrate shop 0001", "python manage.py sqlmigrate shop 0003 > db/0003_a.sql"
    )
    with connect(empty_dsn) as conn:
        assert scalar(conn, "select count(email) from shop_user") == 0
        assert scalar(conn, "select max(name) from django_migrations") == "0002_email"
    assert "0003_a.sql:" in cli("migrate", "up", "db", expect=2).output
