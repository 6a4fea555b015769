-- Writes sessions' counters as hashes that any client can read.
-- KEYS: one hash for each session. ARGV: for each, its version, its life, and its tables in MessagePack ('' deletes).
for i, key in ipairs(KEYS) do
  local version, life, packed = unpack(ARGV, 3 * i - 2, 3 * i)
  if packed == '' then
    redis.call('DEL', key)
  else
    -- A worker that has lost its task may still get here, and must not put older counters back.
    if tonumber(version) > tonumber(redis.call('HGET', key, 'version') or -1) then
      local fields = { 'version', version }
      for kind, counts in pairs(cmsgpack.unpack(packed)) do
        for name, count in pairs(counts) do
          for verdict, number in pairs(count) do
            if number > 0 then
              fields[#fields + 1] = kind .. ':' .. verdict .. ':' .. name
              fields[#fields + 1] = number
            end
          end
        end
      end
      -- A full Redis refuses a script only if its first write can take memory, so DEL must not come first.
      if redis.call('HSET', key, 'version', version) == 0 then redis.call('DEL', key) end
      -- Lua passes only a few thousand arguments at once.
      for first = 1, #fields, 2000 do
        redis.call('HSET', key, unpack(fields, first, math.min(first + 1999, #fields)))
      end
    end
    redis.call('PEXPIRE', key, life)
  end
end
