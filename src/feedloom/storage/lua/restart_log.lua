-- Empties a change log and continues it from a higher sequence number, unless it has reached that number already.
-- KEYS: the stream, its head. ARGV: the sequence number.
local last_id = redis.call('GET', KEYS[2]) or '0-0'
if tonumber(string.match(last_id, '^%d+')) < tonumber(ARGV[1]) then
  redis.call('UNLINK', KEYS[1])
  redis.call('SET', KEYS[2], ARGV[1] .. '-0')
end
