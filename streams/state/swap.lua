-- Compare-and-swap of one value. '' stands for no value.
-- KEYS: the key. ARGV: the expected value, the new one, the key's life and, if the key is a hash, the field.
local expected, value, life, field = unpack(ARGV)
local found
if field then found = redis.call('HGET', KEYS[1], field) else found = redis.call('GET', KEYS[1]) end
if (found or '') ~= expected then return 0 end

if field and value == '' then
  redis.call('HDEL', KEYS[1], field)
elseif field then
  redis.call('HSET', KEYS[1], field, value)
  redis.call('PEXPIRE', KEYS[1], life)
elseif value == '' then
  redis.call('DEL', KEYS[1])
else
  redis.call('SET', KEYS[1], value, 'PX', life)
end
return 1
