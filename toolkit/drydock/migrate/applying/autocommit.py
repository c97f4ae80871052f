"""Statements that no transaction can cover, and how to tell after a crash whether one took effect."""

import re
from dataclasses import replace

from drydock.migrate.applying.indexes import Index, indexes, require_valid_index
from drydock.migrate.applying.session import MigrationSession, StatementError
from drydock.migrate.reading.lexer import Statement
from drydock.migrate.reading.script import CONCURRENT
from drydock.migrate.reading.syntax import parsed, quoted, relation_name


class AutocommitStatement:
    """CALL or DO with commits inside, and anything else that leaves no reliable trace."""

    can_repeat = False

    def __init__(self, session: MigrationSession, statement: Statement) -> None:
        self.session = session
        self.statement = statement

    def before(self) -> list[str]:
        """What to write in the journal, for `took_effect`."""
        return []

    def took_effect(self, before: list[str]) -> bool | None:
        """None if there is no telling. After False, the statement can run again."""
        return False if self.can_repeat else None

    def run(self) -> None:
        is_plain_vacuum = self.statement.matches("vacuum") and "full" not in self.statement.words
        if self.statement.matches(CONCURRENT) or is_plain_vacuum:
            self._patiently(self.statement)
        elif self.can_repeat:
            self.session.retrying(lambda: self.session.execute(self.statement))
        else:
            self.session.execute(self.statement)

    def _patiently(self, statement: Statement) -> None:
        """No read or write queues behind these waits, and a short timeout would only waste the work done so far."""
        session = self.session
        usual = session.value("show lock_timeout")
        patient = f"{max(session.limits.deadline, session.limits.lock_timeout) * 1000:.0f}ms"
        session.value("select pg_catalog.set_config('lock_timeout', %s, false)", patient)
        try:
            session.execute(statement)
        except StatementError as error:
            if error.sqlstate == "55P03":
                raise session.deadline_error(statement) from error
            raise
        finally:
            if not session.conn.closed:
                session.value("select pg_catalog.set_config('lock_timeout', %s, false)", usual)

    def _drop(self, leftovers: list[Index]) -> None:
        for index in leftovers:
            self.session.observer.note(f"{self.statement.place}: dropping the invalid index {index.qualified}")
            self._patiently(replace(self.statement, sql=f"drop index concurrently if exists {index.qualified}"))


class SafeToRepeat(AutocommitStatement):
    can_repeat = True


class CreateIndex(AutocommitStatement):
    def before(self) -> list[str]:
        is_replaced = bool(parsed(self.statement).idxname)
        return [index.qualified for index in self._candidates() if index.is_valid or not is_replaced]

    def took_effect(self, before: list[str]) -> bool:
        built = [index for index in self._candidates() if index.qualified not in before]
        self._drop([index for index in built if not index.is_valid])
        return any(index.is_valid for index in built)

    def run(self) -> None:
        if parsed(self.statement).idxname:
            self._drop([index for index in self._candidates() if not index.is_valid])
        super().run()
        require_valid_index(self.session, self.statement)

    def _candidates(self) -> list[Index]:
        tree = parsed(self.statement)
        name = re.escape(tree.idxname) or r".*_idx\d*"
        return [each for each in indexes(self.session, relation_name(tree.relation)) if re.fullmatch(name, each.name)]


class DropIndex(AutocommitStatement):
    def before(self) -> list[str]:
        name = quoted(*(part.string.sval for part in parsed(self.statement).objects[0].list.items))
        return [name] if self.session.value("select pg_catalog.to_regclass(%s)", name) else []

    def took_effect(self, before: list[str]) -> bool:
        return bool(before) and not self.before()


class Reindex(AutocommitStatement):
    def before(self) -> list[str]:
        return [index.qualified for index in indexes(self.session)]

    def took_effect(self, before: list[str]) -> bool:
        copies = [each for each in indexes(self.session) if re.search(r"_cc(new|old)\d*$", each.name)]
        # A TOAST table's copy is out of an ordinary role's reach.
        reachable = [each for each in copies if not each.qualified.startswith("pg_toast.") or self._reaches_toast()]
        self._drop([each for each in reachable if each.qualified not in before])
        return False

    def _reaches_toast(self) -> bool:
        return bool(self.session.value("select pg_catalog.has_schema_privilege('pg_toast', 'usage')"))


class DetachPartition(AutocommitStatement):
    def before(self) -> list[str]:
        return [] if self._is_pending() is None else ["attached"]

    def took_effect(self, before: list[str]) -> bool:
        if self._is_pending():
            parent, partition = self._tables()
            self._patiently(replace(self.statement, sql=f"alter table {parent} detach partition {partition} finalize"))
        return bool(before) and self._is_pending() is None

    def _tables(self) -> tuple[str, str]:
        tree = parsed(self.statement)
        return relation_name(tree.relation), relation_name(
            getattr(tree.cmds[0].alter_table_cmd, "def").partition_cmd.name
        )

    def _is_pending(self) -> bool | None:
        query = (
            "select inhdetachpending from pg_catalog.pg_inherits"
            " where inhparent = pg_catalog.to_regclass(%s) and inhrelid = pg_catalog.to_regclass(%s)"
        )
        pending: bool | None = self.session.value(query, *self._tables())
        return pending


_BY_OPENING_WORDS = {
    "create (unique )?index concurrently": CreateIndex,
    "drop index concurrently": DropIndex,
    "reindex .*concurrently": Reindex,
    "alter table .* detach partition .* concurrently": DetachPartition,
    "vacuum|cluster|reindex|discard|alter (system|database)": SafeToRepeat,
}


def autocommit_work(session: MigrationSession, statement: Statement) -> AutocommitStatement:
    for words, kind in _BY_OPENING_WORDS.items():
        if statement.matches(words) and parsed(statement) is not None:
            return kind(session, statement)
    return AutocommitStatement(session, statement)
