"""Counts what a claim reads, which unlike its time does not depend on the machine."""


def names(prefix, count):
    return [f"{prefix}{n}" for n in range(count)]


def buffers_of_a_claim(q, worker, jobs=()):
    """With `jobs` ready. The least of three claims, since the first also reads the catalog to make its plans."""
    counts = []
    for _ in range(3):
        if jobs:
            q.enqueue_many(*jobs)
        [explained] = q.value("explain (analyze, buffers, format json) select drydock.claim(%s, 10)", worker)
        counts.append(explained["Plan"]["Shared Hit Blocks"] + explained["Plan"]["Shared Read Blocks"])
    assert q.value("select running from drydock.workers where id = %s", worker) == 3 * len(jobs)
    return min(counts)
