-- Commits one task's state, offset and outbox together.
-- KEYS: the task's head, its residents, then each owned key, once.
-- ARGV: the header named below; a field and value for each resident ('' deletes); a value and life for each owned key.
-- While a Redis Cluster has the task's keys on two nodes, KEYS is the head alone, and the header is followed by the
-- number of residents before and after the commit, and by a journal of the writes, which the client then applies.
local token, serial, previous_offset, offset, state, status, outbox, life, resident_count = unpack(ARGV, 1, 9)
local head = redis.call('HMGET', KEYS[1], 'token', 'serial', 'offset', 'residents', 'journal')
if head[1] ~= token then return 0 end

-- The client retries after a timeout, so this very commit may be in already.
local stored_serial = tonumber(head[2] or 0)
if stored_serial == tonumber(serial) + 1 and head[3] == offset then return 1 end
-- The token alone would miss a Redis that was restored from a snapshot under a live worker.
if stored_serial ~= tonumber(serial) or (head[3] or '') ~= previous_offset or head[5] then return 0 end
local residents = KEYS[2] and redis.call('HLEN', KEYS[2]) or tonumber(ARGV[10])
if residents ~= tonumber(head[4] or 0) then return 0 end

-- At its memory limit Redis refuses a script's first write and allows the rest, but only if that write can
-- take memory. So the head goes first: the commit is whole or absent.
redis.call('HSET', KEYS[1], 'serial', stored_serial + 1, 'offset', offset, 'state', state, 'status', status,
  'outbox', outbox)
redis.call('PEXPIRE', KEYS[1], life)
if not KEYS[2] then
  redis.call('HSET', KEYS[1], 'residents', ARGV[11], 'journal', ARGV[12])
  return 1
end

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
