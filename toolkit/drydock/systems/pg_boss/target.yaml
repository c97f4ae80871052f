name: pg-boss
table: job
claim: 'false'
running: 'false'
