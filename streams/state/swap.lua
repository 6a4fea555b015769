-- Compare-and-swap of one value. '' stands for no value.
-- KEYS: the key. ARGV: the expected value, the new one, and the key's life.
local expected, value, life = unpack(ARGV)
if (redis.call('GET', KEYS[1]) or '') ~= expected then return 0 end

if value == '' then
  redis.call('DEL', KEYS[1])
else
  redis.call('SET', KEYS[1], value, 'PX', life)
end
return 1
