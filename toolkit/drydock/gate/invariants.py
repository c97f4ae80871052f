"""What `verify` checks of a gate and its queue."""

from drydock.checks.invariants.model import Invariant, rows_of
from drydock.gate.target import GatedTarget


def invariants_of(target: GatedTarget) -> list[Invariant]:
    gate, option = target.description.gate, f"--target {target.name}"
    return [
        Invariant(
            "gate",
            "The gate is in place.",
            rows_of(
                f"select fault from {gate}.faults()",
                "The gate is broken, so no fence, pause or retirement stops a claim.",
                f"Put it back with: {target.install_command}",
            ),
        ),
        Invariant(
            "abandoned-jobs",
            "No running job has lost its worker.",
            rows_of(
                f"select format('job %s (%s) on worker %s', id, kind, worker) from {gate}.running where is_silent",
                "Some running jobs are on workers that have gone silent.",
                f"If those are gone: drydock run recover-stuck-jobs {option} -p running_for=DURATION",
            ),
            "warning",
        ),
        Invariant(
            "retired-workers",
            "No retired worker is still asking for jobs.",
            rows_of(
                f"select name from {gate}.workers where present and state = 'retired'",
                "Retired workers are still asking for jobs. They get none, but can delay those that they ask for.",
                "Stop them.",
            ),
            "warning",
        ),
        Invariant(
            "locked-out",
            "Every enabled function that has workers has one that may claim.",
            rows_of(
                f"""select format('%s has only %s', function_name, string_agg(version, ', '))
                from {gate}.labels join {gate}.functions using (function_name)
                where present and enabled
                    and not exists (select from {gate}.labels where present and state = 'active')
                group by function_name""",
                "Every worker that asks for jobs is retired, so the jobs wait.",
                f"Start the new code with its label, or go back: drydock run rollback {option}",
            ),
            "warning",
        ),
    ]
