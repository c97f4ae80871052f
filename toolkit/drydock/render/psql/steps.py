"""One step's psql: its action's statements, with what it takes to judge, repeat and record them."""

import json
from collections.abc import Iterator, Sequence

from drydock.db.literals import literal
from drydock.db.redaction import redact
from drydock.engine.actions.base import Role
from drydock.engine.actions.statements import SQL, Ask, Assign, Change, DrydockCommand, Note, Set, Write
from drydock.render.printing import Position, as_macro
from drydock.render.psql import values
from drydock.render.psql.language import drydock_command, write_language
from drydock.render.psql.setup import by_hand_reason, dollar_quoted, quietly, supplied_by, writing
from drydock.render.psql.terms import InexpressibleError, NotKnownError, Term
from drydock.render.psql.writer import Writer, only_if
from drydock.targets.queries import Binding, Query, Unknown

_NOT_FOR_ROWS = ("about", "expect", "if", "exit", "materialized")
WARN = "\\if :dd_ok \\else \\warn Warning: :dd_summary \\endif"


class StepSql:
    def __init__(self, at: Position, *, wants_result: bool = False) -> None:
        if at.step.obstacle:
            raise NotKnownError(at.step.obstacle)
        self.at, self._planned = at, at.step.planned
        self._out = Writer(
            self._planned.id, self._planned.step.on_failure == "warn", wants_result, at.outline.has_secrets
        )
        self._supplied = supplied_by(at.target)
        self.given = values.arguments(self._planned)
        self._values = values.run_facts(at)._asdict() | {name: values.as_value(v) for name, v in self.given.items()}
        self.conditions = [sql for each in self._planned.conditions if (sql := values.condition_sql(each))]
        macros = {
            name: as_macro(getattr(self._out, name)) for name in ("check", "wait", "change", "record", "result", "run")
        }
        self._template = at.template({f"{name}_": value for name, value in self.given.items()} | self.given | macros)

    def write(self, later: str) -> tuple[str, list[str]]:
        """The step, and the checks to make for it before the first step. `later` is the rest of the script."""
        checks = [_timed(check) for check in self._preconditions() if check]
        body = list(self._body())
        if self._out.wants_result and not self._out.gave_result:
            raise InexpressibleError("a later step uses its results, which its template does not give")
        if self.at.role and f"dd_{(ended := f'{self.at.role.name.lower()}_ended')}" in later:
            body.append(f"select clock_timestamp() as {ended} \\gset dd_")
        body += self._out.endings
        if self._out.masks and self.at.step.may_use_secret:
            # PostgreSQL's messages quote values, and psql cannot mask them.
            body = ["\\set VERBOSITY sqlstate", *body, "\\set VERBOSITY terse"]
        body = [*self._guards(), *body]
        if any("dd_steps" in text for text in (*checks, *self.conditions)):
            body, checks = [*checks, *body], []
        text = _timed("\n".join(filter(None, body)))
        if any(redact(each) != each for each in (text, *checks, *self.conditions)):
            raise InexpressibleError("it holds a password, which belongs in a parameter of type secret")
        skipped = "\\echo 'Skipped: its condition is false.'"
        return self.if_due(text, skipped), [self.if_due(check) for check in checks]

    @property
    def certain_conditions(self) -> list[str]:
        """Those that can be worked out before the first step."""
        return [condition for condition in self.conditions if "dd_steps" not in condition]

    def if_due(self, body: str, otherwise: str = "") -> str:
        for condition in reversed(self.conditions):
            body = only_if(condition, body, otherwise)
        return body

    def judged(self, query: Query, then: str = "", **more: object) -> str:
        binding = self._bind(query, **more)
        return only_if(binding.condition, "\n".join(filter(None, (self._answer(binding, ":dd_judge"), then))))

    def _preconditions(self) -> Iterator[str]:
        action = self._planned.action_type
        yield from values.argument_checks(self._planned)
        held = dict.fromkeys(action.holds or [("function", "function")] * isinstance(self.given.get("function"), Term))
        if any(each is self.at.step for each in self.at.outline.steps):
            for noun, argument in held:
                if names := self.given[argument]:
                    names = names.sql if names.type.endswith("[]") else f"array[{names.sql}]"
                    yield f"select array(select '{noun} ' || unnest({names})) as subjects \\gset dd_\n:dd_require_free"
        if self._template is not None:
            if isinstance(self.given.get("function"), Term):
                yield self.judged(SQL["functions_exist"], ":dd_require")
            yield str(getattr(self._template, "preflight", str)()).strip()
            return
        statements = self.at.statements
        self._values |= statements.progress.first_values()
        yield from (self.judged(query, ":dd_require") for query in statements.requires)
        yield from (self.judged(query, WARN) for query in statements.warns)
        if isinstance(command := statements.language, DrydockCommand) and (more := command.trial(self._values)):
            yield drydock_command(command, self._out, self.given, more=f" {more}")

    def _guards(self) -> Iterator[str]:
        for fence in self.at.lifted_fences():
            earlier = StepSql(fence)
            held = self.judged(SQL["fence_held"], ":dd_require", function=values.as_value(earlier.given["function"]))
            yield earlier.if_due(held)
        if self._planned.action_type.relies_on_fence and self.at.earlier:
            yield ":dd_check_fences"
            for drain in (StepSql(each) for each in self.at.relied_on() if each.role is Role.DRAIN):
                for part in drain.at.statements.checks if drain._template is None else ():
                    yield "-- What an earlier step waited for must still be so."
                    yield drain.if_due(drain.judged(part.query, ":dd_require"))

    def _body(self) -> Iterator[str]:
        if self._template is not None:
            yield str(self._template).strip()
            return
        statements, out = self.at.statements, self._out
        gives = [part.gives for part in statements.closing if isinstance(part, Write | Set) and part.gives]
        patience = " + ".join(self.given[name].sql for name in statements.patience)
        if why := self.at.not_applicable:
            yield f"\\echo {literal(why)}"
            yield out.result(f"""select {", ".join(f"'[]'::jsonb as {name}" for name in gives)}""")
        elif isinstance(statements.language, DrydockCommand):
            yield drydock_command(statements.language, out, self.given, patience, self._turn(statements.turn))
        elif statements.language:
            uses_secret = out.masks and self.at.step.may_use_secret
            yield from write_language(statements.language, out, self.given, patience, uses_secret)
        else:
            yield from self._statements(patience)
            columns = [f":'dd_{name}'::text[] as {name}" for name in gives]
            columns += [f":'dd_progress'::jsonb -> '{name}' as {name}" for name in statements.results]
            yield out.result(f"select {', '.join(columns)}")

    def _statements(self, patience: str) -> Iterator[str]:
        statements, out = self.at.statements, self._out
        first = statements.progress.first_values()
        if progress := values.progress_values(statements.progress):
            yield f"select {literal(first)} as progress \\gset dd_"
        yield from map(self._part, statements.opening)
        self._values |= progress
        if statements.fall_back:
            yield self._arm(statements.fall_back)
        if turn := self._turn([*statements.turn, *statements.checks]):
            yield out.repeat(turn, patience or "interval '0'") if patience or statements.turn else turn
            if statements.fall_back and self._planned.step.on_failure == "abort":
                yield ":dd_roll_back"
            yield from self._tally()
            yield "" if statements.only_delays else out.go_on_if_ok()
        for part in statements.closing:
            yield self._part(part)
        if any(isinstance(part, Note) for part in statements.closing):
            yield from self._tally()

    def _turn(self, parts: Sequence[Change]) -> str:
        """Each part runs only if the one before it has passed, or has neither been busy nor stopped the step."""
        text = ""
        for part in reversed(parts):
            if isinstance(part, Ask):
                keep = "\\set dd_said :dd_summary \\\\\n{}\n\\if :dd_ok \\set dd_summary :dd_said \\endif \\\\"
                rest = f"\\if :dd_ok {keep.replace('{}', text)} \\endif \\\\" if text else ""
                own = self.judged(part.query)
                text = "\n".join(filter(None, (own, rest))) if own else text
            elif isinstance(part, Note):
                text = "\n".join((self._noted(part), *([f"\\if :dd_going \\\\\n{text}\n\\endif \\\\"] if text else [])))
            else:
                text = "\n".join(filter(None, (self._part(part), text)))
        return text

    def _part(self, part: Change) -> str:
        match part:
            case Ask():
                binding = self._bind(part.query)
                if binding.condition is False:
                    return ""
                passed = "select true as ok, '' as summary \\gset dd_\n" * (binding.condition is not True)
                return f"{passed}{self.judged(part.query)}\n{self._out.go_on_if_ok()}"
            case Note():
                return f"{self._noted(part)}\n{self._out.go_on_if_ok()}"
            case Write():
                return self._written(part)
            case Assign():
                version = f":{part.version}" if part.version else "''"
                value = f":{part.value}{'::float8' * (part.field == 'share')}"
                rows = f"select unnest(:{part.name}[]) as name, {version} as version, {value} as value"
                return self._set(part.field, Query("", rows, {"if": part.value} if part.only_if_given else {}))
            case Set():
                return self._set(part.field, part.query, part.gives)

    def _noted(self, part: Note) -> str:
        binding = self._bind(part.query)
        return only_if(binding.condition, self._answer(binding, ":dd_note"))

    def _written(self, part: Write) -> str:
        binding = self._bind(part.query)
        if not part.gives:
            return only_if(binding.condition, quietly(binding.statements()))
        self._values[part.gives] = Unknown(f":'dd_{part.gives}'::text[]", is_list=True)
        ids = "coalesce(array_agg(id::text), '{}')"
        told = f", :'dd_deprecated'::text[] || {ids} as deprecated" * (self.at.role is Role.DEPRECATE)
        *first, last = binding.statements(f"select {ids} as {part.gives}{told}, count(*) as count from answer")
        return "\n".join(
            filter(None, (quietly(first), f"{last} \\gset dd_", f"\\echo {part.gives.title()}: :dd_count"))
        )

    def _set(self, field: str, query: Query, gives: str = "") -> str:
        binding = self._bind(query)
        wanted = f"jsonb_build_object('field', '{field}', 'name', name, 'version', version, 'wanted', value::text)"
        also = f", coalesce(array_agg(distinct version) filter (where value), '{{}}') as {gives}" * bool(gives)
        then = f"select {literal(self._planned.id)} as step, coalesce(jsonb_agg({wanted}), '[]') as wanted{also}"
        then += " from answer"
        if not binding.condition:
            return ""
        statement = writing(self.at.target, [field], literal(by_hand_reason(self.at.outline)))
        changed = self._out.change(f"select {statement} from :dd_changes :dd_write\n:dd_read_back\n:dd_verify")
        return only_if(binding.condition, f"{binding.statements(then)[-1]} \\gset dd_\n:dd_record\n{changed}")

    def _arm(self, part: Set) -> str:
        """From here on, the statements for putting things back begin with these."""
        [rows] = self._bind(part.query).statements(f"select '{part.field}', name, version, value::text, 0 from answer")
        return f"select {dollar_quoted(f' union all ({rows}) ', 'undo')} as fall_back \\gset dd_"

    def _tally(self) -> Iterator[str]:
        if results := self.at.statements.results:
            counts = ", ".join(f"'{name}: ' || (:'dd_progress'::jsonb ->> '{name}')" for name in results)
            yield f"select concat_ws(', ', {counts}) as tally \\gset dd_ \\echo :dd_tally"

    def _answer(self, binding: Binding, ending: str) -> str:
        words = {key: text for key, text in binding.words.items() if key not in _NOT_FOR_ROWS}
        if not (statements := binding.statements(f"select {literal(json.dumps(words))} as words, {ending}")):
            return ""
        return "\n".join(filter(None, (quietly(statements[:-1]), statements[-1])))

    def _bind(self, query: Query, **more: object) -> Binding:
        return self.at.bind(query, self._values | more, self._supplied)


def _timed(text: str) -> str:
    return f"select clock_timestamp() as began \\gset dd_\n{text}" if "dd_began" in text else text
