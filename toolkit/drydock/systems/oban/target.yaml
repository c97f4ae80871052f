name: oban
table: oban_jobs
claim: 'false'
running: 'false'
