-- Takes a task over. KEYS: its head and its residents. ARGV: a token, the head's life, and '1' to accept a loss.
local residents = redis.call('HLEN', KEYS[2])
local whole = residents == tonumber(redis.call('HGET', KEYS[1], 'residents') or 0)
if not whole and ARGV[3] ~= '1' then return false end

redis.call('HSET', KEYS[1], 'token', ARGV[1], 'residents', residents)
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return redis.call('HMGET', KEYS[1], 'serial', 'offset', 'state', 'outbox')
