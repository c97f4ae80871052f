"""An App whose jobs fail as often as their payload says."""

from drydock import App

app = App()


@app.job("job")
async def work(job):
    if job.attempt <= job.payload["failures"]:
        raise ValueError(f"Attempt {job.attempt} of job {job.id} fails.")
