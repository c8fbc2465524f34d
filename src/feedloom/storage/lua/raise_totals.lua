-- Sets item totals, unless the stored ones include later rows.
-- KEYS: a hash of totals. ARGV: item keys and their totals, each of which starts with the time of its latest row.
local function get_time(totals) return tonumber(string.match(totals, '^%d+')) end

for index = 1, #ARGV, 2 do
  local stored = redis.call('HGET', KEYS[1], ARGV[index])
  if not stored or get_time(stored) < get_time(ARGV[index + 1]) then
    redis.call('HSET', KEYS[1], ARGV[index], ARGV[index + 1])
  end
end
