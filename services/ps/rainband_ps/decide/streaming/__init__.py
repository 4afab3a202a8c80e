"""The rounds of `diloco`, where the weights travel a few fragments at a time.

`schedule` shares out the batches, `fragment_ledger` follows each until every fragment has carried
it, `tuner` chooses how long the rounds are, and `rounds` turns all that into commits.
"""
