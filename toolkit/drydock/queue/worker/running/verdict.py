"""Decides which outcome to record, from the way that a handler ended."""

from drydock.db.errors import ConfigurationError, DrydockError
from drydock.durations import format_duration
from drydock.queue import codec
from drydock.queue.app import Handler, check_has_run
from drydock.queue.job import COMPLETED, Outcome, to_seconds
from drydock.queue.link import log
from drydock.queue.worker.claim import INTERRUPTED, UNCOMMITTED, Claim
from drydock.queue.worker.running.deputy_program import ENDS_WITH_PROCESS


def decide(job: Claim, handler: Handler, result: object, error: BaseException | None) -> Outcome | None:
    if job.recorded_status:
        if error is not None:
            log.error("%r raised after its transaction had committed. %s", job, codec.describe_exception(error))
        return job.outcome
    if job.stop_request == "timeout":
        job.error = TimeoutError(f"The handler outlasted its timeout of {format_duration(handler.timeout or 0)}.")
        job.fail(job.error)
    elif job.stop_request and (error is not None or (job.was_told and job.outcome is None)):
        return INTERRUPTED
    elif error is not None and job.transaction_cut_short and job.may_be_refunded:
        log.warning("%r goes back at no cost: its transaction was cut short. %s", job, codec.describe_exception(error))
        return INTERRUPTED
    elif error is not None:
        job.error = error
        job.fail(error)
    elif job.joined:
        # If the handler did commit, the claim is gone and this is refused.
        return UNCOMMITTED
    elif job.outcome is None:
        try:
            check_has_run(result)
            job.complete(result)
        except ConfigurationError as refusal:
            job.error = refusal
            job.fail(f"The handler of {job.kind} cannot be used. {refusal}", retry=False)
        except DrydockError as refusal:
            # Another attempt would repeat the work only to be refused again.
            job.error = refusal
            job.fail(f"The handler succeeded, but its {refusal}", retry=False)
    outcome = job.outcome or COMPLETED
    return _failure(job, handler, outcome) if outcome.action == "fail" else outcome


def refuse_payload(job: Claim, error: BaseException) -> Outcome:
    job.error = error
    # Not the exception's traceback, and only its first lines: some validators quote the whole payload.
    text = codec.storable_text(f"The payload is not valid for {job.kind}: {error}", 1000)
    log.error("%r is dead. %s", job, text)
    return Outcome("fail", text, retry=False)


def runaway(job: Claim, handler: Handler, is_running: bool) -> Outcome:
    job.error = TimeoutError(
        f"The handler outlasted its timeout of {format_duration(handler.timeout or 0)} and did not stop when told to."
    )
    text = codec.describe_exception(job.error)
    return Outcome("fail", f"{text} {ENDS_WITH_PROCESS}" if is_running else text, retry=False)


def _failure(job: Claim, handler: Handler, outcome: Outcome) -> Outcome:
    log.warning("%r failed. %s", job, outcome.text, may_lag=True)
    if handler.backoff is None or outcome.delay is not None:
        return outcome
    failure = max(job.attempt - job.extra.crashes - job.extra.postponements, 1) if job.extra else job.attempt
    try:
        return Outcome("fail", outcome.text, to_seconds(handler.backoff(failure), "backoff"), retry=outcome.retry)
    except BaseException as error:
        log.error("The backoff of %s failed; using the default. %s", job.kind, codec.describe_exception(error))
        return outcome


def unstoppable(delay: float) -> Outcome:
    """For a handler that only the process's exit will stop. The delay keeps its retry from starting beside it."""
    return Outcome("interrupt", delay=delay)
