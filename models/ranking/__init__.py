"""Reorders a result list for one session.

`features` describes each result, `ranker` learns their weights from `examples`, and `controls` limits the order.
"""
