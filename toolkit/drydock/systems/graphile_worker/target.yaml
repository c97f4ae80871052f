name: graphile-worker
table: _private_jobs
claim: 'false'
running: 'false'
