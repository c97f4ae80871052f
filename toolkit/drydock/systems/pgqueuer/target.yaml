name: pgqueuer
table: pgqueuer
claim: 'false'
running: 'false'
