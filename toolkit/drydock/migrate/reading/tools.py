"""How each tool names its files, marks their halves and keeps its history. A further tool is one entry in LAYOUTS.

Patterns ignore letter case. Those for names match a whole path below the folder; the others match within a line.
"""

from drydock.migrate.reading.layouts import HistoryTable, Layout, Markers, PlaceholderSyntax, Refusal, Role

DOLLAR_BRACES = r"\$\{([^{}\n]+)\}"
_COMMENT = r"^[ \t]*--[ \t]*"
_NUMBER = r"(?![0-9]+\.(?:un)?do\.)(?P<version>[0-9]+(?:\.[0-9]+)*)(?P<title>[._-][^/]*?)??"
_NUMBERED = {Role.DOWN: rf"{_NUMBER}\.(down|rollback|undo|revert)\.sql", Role.UP: rf"{_NUMBER}(\.up)?\.sql"}
_FOLDER = r"(?P<version>[0-9]+)(?P<title>[_-][^/]*)?"
_DIESEL_FOLDER = r"(?P<version>[0-9]+(?:-[0-9]+)*)(?P<title>[_-][^/]*)?"
_UNNUMBERED = r"(?!(.*/)?v?[0-9][^/]*$|.*/(migration|up|down)\.sql$).*"
_FOLDERS = {Role.DOWN: rf"{_FOLDER}/down\.sql", Role.UP: rf"{_FOLDER}/migration\.sql", Role.IGNORED: _UNNUMBERED}
_FLYWAY = r"(?P<version>[0-9]+(?:[._][0-9]+)*)(?P<title>__[^/]*)?\.sql"
_CALLBACK = r"(__[^/]*)?\.sql"
_POSTGRATOR = r"(?P<version>[0-9]+)\.{}(\.[^/]*)?\.sql"
_BREAKPOINT = r"(?:^|(?<=;))[ \t]*--> statement-breakpoint"
_CHANGESET = rf"{_COMMENT}changeset[ \t]+[^:\n]+:[ \t]*\S+"
_VERSIONS = "select version::text, 'applied' from {}"
_BY_HAND = "Drydock would run it everywhere. Take it out of the folder, or put the condition in a DO block."
_MISSPELT = "It is no marker of that tool's. If a down half starts there, correct it; if not, reword it."


def _up_and_down(prefix: str, blank: str, skips_what_is_above: bool = False) -> Markers:
    """Comments in which the word up or down follows the tool's prefix."""
    return Markers(rf"{_COMMENT}{prefix}up\b.*", rf"{_COMMENT}{prefix}down\b.*", blank, skips_what_is_above)


_DRIZZLE_HISTORY = HistoryTable(
    "drizzle.__drizzle_migrations",
    "id hash created_at",
    "select to_jsonb(t) ->> 'name', created_at::text, hash, 'applied' from {} t",
    by_number=False,
)

NUMBERED = Layout(
    "numbered files",
    _NUMBERED,
    no_transaction=r"\A-- no-transaction|^-- atlas:txmode none",
    refusals=(
        Refusal(r"^-- atlas:(checkpoint|txtar)\b", "It is Atlas's. Keep only plain SQL that runs once."),
        Refusal(
            r"^-- .*OPERATION (THAT )?CANNOT BE WRITTEN AS SQL",
            "Django puts it in place of Python code. Write that step as SQL, or leave it to manage.py migrate.",
        ),
    ),
    histories={
        "golang-migrate": HistoryTable(
            "schema_migrations",
            "version dirty",
            "select version::text, case when dirty then 'failed' else 'all up to' end from {} where version >= 0",
        ),
        "sqlx": HistoryTable(
            "_sqlx_migrations",
            "version success execution_time installed_on description",
            "select version::text, case when success then 'applied' else 'failed' end from {}",
        ),
        "Supabase": HistoryTable("supabase_migrations.schema_migrations", "version statements", _VERSIONS),
        "Atlas": HistoryTable(
            "atlas_schema_revisions.atlas_schema_revisions",
            "version type applied total partial_hashes",
            "select version, case when applied < total then 'failed' when type & 1 = 1 then 'all up to'"
            " else 'applied' end from {} where version ~ '^[0-9]'",
        ),
    },
)

FLYWAY = Layout(
    "Flyway",
    {
        Role.DOWN: f"(.*/)?u{_FLYWAY}",
        Role.UP: f"(.*/)?v{_FLYWAY}",
        Role.BASELINE: f"(.*/)?b{_FLYWAY}",
        Role.REPEATABLE: r"(.*/)?r__[^/]+\.sql",
        Role.AFTER_CHANGES: f"(.*/)?afterMigrateApplied{_CALLBACK}",
        Role.AFTER_EVERY_RUN: f"(.*/)?afterMigrate{_CALLBACK}",
        Role.IGNORED: f"(.*/)?(before|after)(Clean|Info|Repair|Baseline)(Error)?{_CALLBACK}",
        Role.UNSUPPORTED: rf"(.*/)?((before|after)(Each|Migrate|Undo|Validate|Repeat|Version|Connect|Create)[a-z]*"
        rf"|createSchema){_CALLBACK}",
    },
    new=("V{number}__{slug}.sql",),
    down_file="U1__name.sql",
    settings="{file}.conf",
    no_transaction=r"^[ \t]*executeInTransaction[ \t]*=[ \t]*false|^-- flyway:executeInTransaction[ \t]*=[ \t]*false",
    refusals=(Refusal(r"^(?:[ \t]*|-- flyway:)shouldExecute[ \t]*=(?![ \t]*true\s*$).*", _BY_HAND),),
    placeholders=PlaceholderSyntax(DOLLAR_BRACES, verbatim="placeholderReplacement=false"),
    histories={
        "Flyway": HistoryTable(
            "flyway_schema_history",
            "installed_rank version type success",
            """
            select coalesce(version, (to_jsonb(t) ->> 'script') || ':' || (to_jsonb(t) ->> 'checksum')), case
                when not success then 'failed' when type like '%BASELINE' then 'all up to'
                when type like 'UNDO%' or type = 'DELETE' then 'undone' else 'applied'
            end
            from (
                select *, lead(true) over (partition by to_jsonb(t) ->> 'script' order by installed_rank) as ran_again
                from {} t
            ) t where type <> 'SCHEMA' and (version is not null or ran_again is null) order by installed_rank
            """,
        )
    },
)

# Where several fit a folder equally well, the first is taken.
LAYOUTS = (
    Layout(
        "numbered -up and -down files",
        {Role.DOWN: rf"{_NUMBER}[._-](down|rollback|undo|revert)\.sql", Role.UP: rf"{_NUMBER}([._-]up)?\.sql"},
        new=("{number}_{slug}-up.sql", "{number}_{slug}-down.sql"),
        down_file="0001_name-down.sql",
        # By itself, 0007_scale_down.sql is an up file.
        sign_file=r"([^/\n]+)[_-](down|rollback|undo|revert)\.sql(?=\n(?s:.*\n)?\1([._-]up)?\.sql$)",
        no_transaction=NUMBERED.no_transaction,
    ),
    Layout(
        "dbmate",
        _NUMBERED,
        markers=_up_and_down(r"migrate:[ \t]*", "-- migrate:up\n\n\n-- migrate:down\n\n"),
        no_transaction=rf"{_COMMENT}migrate:.*transaction:false",
        refusals=(Refusal(rf"{_COMMENT}migrate:(?!(up|down)\b)\w.*", _MISSPELT),),
        histories={
            "dbmate": HistoryTable("schema_migrations", "version", f"{_VERSIONS} where version::text ~ '^[0-9]+$'")
        },
    ),
    Layout(
        "goose",
        _NUMBERED,
        markers=_up_and_down(r"\+goose[ \t]+", "-- +goose Up\n\n\n-- +goose Down\n\n"),
        sign_line=rf"{_COMMENT}\+goose[ \t]",
        no_transaction=rf"{_COMMENT}\+goose[ \t]+no transaction",
        refusals=(
            Refusal(
                rf"{_COMMENT}\+goose[ \t]+(?!(up|down|statement(begin|end)|no transaction|envsub[ \t]+o(n|ff))\b)\S.*",
                _MISSPELT,
            ),
        ),
        placeholders=PlaceholderSyntax(
            r"\\\\|[\\$]\$|\$\{(\w+)(?::?[-?][^{}\n]*)?\}|\$\{|\$([a-z_][a-z0-9_]*)",
            escapes={"\\\\": "\\\\", "\\$": "$", "$$": "$"},
            switch=rf"{_COMMENT}\+goose[ \t]+envsub[ \t]+(on|off)\b",
        ),
        histories={
            "goose": HistoryTable(
                "goose_db_version",
                "id version_id is_applied",
                "select version_id::text, case when is_applied then 'applied' else 'undone' end"
                " from {} where version_id > 0 order by id",
            )
        },
    ),
    Layout(
        "sql-migrate",
        _NUMBERED,
        markers=_up_and_down(r"\+migrate[ \t]+", "-- +migrate Up\n\n\n-- +migrate Down\n\n", skips_what_is_above=True),
        no_transaction=rf"{_COMMENT}\+migrate.*notransaction",
        refusals=(Refusal(rf"{_COMMENT}\+migrate[ \t]+(?!(up|down|statement(begin|end))\b)\S.*", _MISSPELT),),
        shares_versions=True,
        histories={
            "sql-migrate": HistoryTable("gorp_migrations", "id applied_at", "select id::text, 'applied' from {}", False)
        },
    ),
    Layout(
        "tern",
        {**_NUMBERED, Role.IGNORED: ".*/.*"},  # Subfolders hold what its templates include.
        sign_file=r"tern\.conf",
        sign_line=r'^---- tern: |\{\{ *env "',
        markers=Markers(
            None,
            r"^[ \t]*---- create above / drop below ----[ \t\r]*$",
            "\n\n---- create above / drop below ----\n\n",
            plain_comments=True,
        ),
        no_transaction=r"^---- tern: disable-tx ----",
        placeholders=PlaceholderSyntax(r"\{\{ *\.(\w+) *\}\}|\{\{"),
        histories={
            "tern": HistoryTable(
                "schema_version", "version", "select version::text, 'all up to' from {} where version::text ~ '^[1-9]'"
            )
        },
    ),
    Layout(
        "Drizzle",
        {Role.UP: rf"{_NUMBER}\.sql"},
        sign_file=r"meta/_journal\.json",
        journal="meta/_journal.json",
        separator=_BREAKPOINT,
        shares_versions=True,
        histories={"Drizzle": _DRIZZLE_HISTORY},
    ),
    Layout(
        "Drizzle",
        _FOLDERS,
        new=("{number}_{slug}/migration.sql",),
        down_file="0001_name/down.sql",
        sign_file=r"[^/]+/snapshot\.json",
        separator=_BREAKPOINT,
        shares_versions=True,
    ),
    Layout(
        "node-pg-migrate",
        _NUMBERED,
        markers=Markers(
            rf"{_COMMENT}[- \t]*up[ \t]+migration[- \t\r]*([:(].*)?$",
            rf"{_COMMENT}[- \t]*down[ \t]+migration[- \t\r]*([:(].*)?$",
            "-- Up Migration\n\n\n-- Down Migration\n\n",
            skips_what_is_above=True,
            plain_comments=True,
        ),
        histories={
            "node-pg-migrate": HistoryTable(
                "pgmigrations", "id name run_on", "select name::text, 'applied' from {}", False
            )
        },
    ),
    Layout(
        "Liquibase",
        _NUMBERED,
        sign_line=rf"{_COMMENT}(liquibase formatted sql|changeset[ \t]+[^:\n]+:(\S|[ \t]+\S+[ \t]+\(?\w+:))",
        header=rf"{_COMMENT}liquibase[ \t]*formatted",
        separator=rf"(?={_CHANGESET})",
        delimiter=rf"""{_CHANGESET}(?:(?!.*splitStatements:false).*\bendDelimiter:"?(?:\\n)?([^\s"$]+))?""",
        no_transaction=rf"{_COMMENT}changeset.*\brunInTransaction:\s*false",
        refusals=(
            Refusal(
                rf"""{_CHANGESET}[ \t].*?\b((contexts?|contextFilter|labels):|ignore:\s*"?true|dbms:(?=.*!postgresql)"""
                r"""|dbms:(?![ \t]*"?(([\w, ]*,[ ]*)?(postgresql|all)\b|!\w+(, *!\w+)*(?![\w,])))).*""",
                _BY_HAND,
            ),
            Refusal(
                rf"{_COMMENT}(precondition(s[ \t]+on|-)|ignoreLines:|include(All)?[ \t]+(file|path)[:=]).*", _BY_HAND
            ),
            Refusal(
                rf"""{_COMMENT}changeset.*\b(runAlways:\s*"?true|failOnError:\s*"?false)""",
                "Drydock runs a file once, and stops at an error. Remove that attribute if this will do.",
            ),
        ),
        placeholders=PlaceholderSyntax(DOLLAR_BRACES),
        histories={
            # A file counts as applied only if the table has as many changesets of it as the file has.
            "Liquibase": HistoryTable(
                "databasechangelog",
                "id author filename exectype",
                "select filename || suffix, event from (select filename, count(*) from {} group by 1) files,"
                " lateral (values ('', 'failed'), (':' || count, 'applied')) steps (suffix, event) order by suffix",
                by_number=False,
            )
        },
    ),
    Layout(
        "yoyo",
        {**_NUMBERED, Role.AFTER_CHANGES: r"post-apply[^/]*\.sql"},
        new=("{number}_{slug}.sql", "{number}_{slug}.rollback.sql"),
        down_file="0001_name.rollback.sql",
        sign_file=r"[^/]*\.rollback\.sql|post-apply[^/]*\.sql",
        sign_line=rf"{_COMMENT}((?-i:depends)[ \t]*:|transactional[ \t]*:[ \t]*(true|false))",
        no_transaction=rf"{_COMMENT}transactional[ \t]*:[ \t]*false",
        depends=rf"{_COMMENT}depends[ \t]*:(.*)",
        shares_versions=True,
        histories={
            "yoyo": HistoryTable(
                "_yoyo_migration", "migration_id applied_at_utc", "select migration_id, 'applied' from {}", False
            )
        },
    ),
    NUMBERED,
    FLYWAY,
    Layout(
        "postgrator",
        {Role.DOWN: _POSTGRATOR.format("undo"), Role.UP: _POSTGRATOR.format("do")},
        new=("{number}.do.{slug}.sql", "{number}.undo.{slug}.sql"),
        down_file="0001.undo.name.sql",
        histories={"postgrator": HistoryTable("schemaversion", "version", f"{_VERSIONS} where version::text <> '0'")},
    ),
    Layout(
        "Prisma",
        _FOLDERS,
        new=("{number}_{slug}/migration.sql",),
        down_file="0001_name/down.sql",
        sorts_as_text=True,
        shares_versions=True,
        histories={
            "Prisma": HistoryTable(
                "_prisma_migrations",
                "migration_name finished_at rolled_back_at",
                "select migration_name, to_jsonb(t) ->> 'checksum',"
                " case when finished_at is null then 'failed' else 'applied' end"
                " from {} t where rolled_back_at is null order by finished_at nulls first",
                by_number=False,
            )
        },
    ),
    Layout(
        "Diesel",
        {Role.DOWN: rf"{_DIESEL_FOLDER}/down\.sql", Role.UP: rf"{_DIESEL_FOLDER}/up\.sql", Role.IGNORED: _UNNUMBERED},
        new=("{number}_{slug}/up.sql", "{number}_{slug}/down.sql"),
        down_file="0001_name/down.sql",
        settings="{folder}/metadata.toml",
        no_transaction=r"^[ \t]*run_in_transaction[ \t]*=[ \t]*false",
        sorts_as_text=True,
        histories={"Diesel": HistoryTable("__diesel_schema_migrations", "version run_on", _VERSIONS, by_number=False)},
    ),
)
