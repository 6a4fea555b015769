-- Commits one task's state, offset and outbox together.
-- KEYS: the task's head, its residents, then each owned key, once.
-- ARGV: the header named below; a field and value for each resident ('' deletes); a value and life for each owned key.
local token, serial, previous_offset, offset, state, status, outbox, life, resident_count = unpack(ARGV, 1, 9)
local head = redis.call('HMGET', KEYS[1], 'token', 'serial', 'offset', 'residents')
if head[1] ~= token then return 0 end

-- The client retries after a timeout, so this very commit may be in already.
local stored_serial = tonumber(head[2] or 0)
if stored_serial == tonumber(serial) + 1 and head[3] == offset then return 1 end
-- The token alone would miss a Redis that was restored from a snapshot under a live worker.
if stored_serial ~= tonumber(serial) or (head[3] or '') ~= previous_offset then return 0 end
local residents = redis.call('HLEN', KEYS[2])
if residents ~= tonumber(head[4] or 0) then return 0 end

-- At its memory limit Redis refuses a script's first write and allows the rest, but only if that write can
-- take memory. So the head goes first: the commit is whole or absent.
redis.call('HSET', KEYS[1], 'serial', stored_serial + 1, 'offset', offset, 'state', state, 'status', status,
  'outbox', outbox)
redis.call('PEXPIRE', KEYS[1], life)

-- A node that is giving the slot away aborts a script that touches a missing key, and Redis deletes an empty hash.
-- So deletions come last, and nothing touches the hash once it is empty.
local first_owned = 10 + 2 * tonumber(resident_count)
for at = 10, first_owned - 1, 2 do
  if ARGV[at + 1] ~= '' then residents = residents + redis.call('HSET', KEYS[2], ARGV[at], ARGV[at + 1]) end
end
for at = 10, first_owned - 1, 2 do
  if ARGV[at + 1] == '' and residents > 0 then residents = residents - redis.call('HDEL', KEYS[2], ARGV[at]) end
end
if residents > 0 then redis.call('PEXPIRE', KEYS[2], life) end
redis.call('HSET', KEYS[1], 'residents', residents)
for i = 3, #KEYS do
  local at = first_owned + 2 * (i - 3)
  if ARGV[at] == '' then
    redis.call('DEL', KEYS[i])
  else
    redis.call('SET', KEYS[i], ARGV[at], 'PX', ARGV[at + 1])
  end
end
return 1
