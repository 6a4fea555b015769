-- Takes a task over. It names one key only, so that it also runs while a Redis Cluster moves the task's slot.
-- KEYS: the task's head. ARGV: a token and the head's life.
redis.call('HSET', KEYS[1], 'token', ARGV[1])
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return redis.call('HMGET', KEYS[1], 'serial', 'offset', 'state', 'outbox', 'residents')
