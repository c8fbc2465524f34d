-- Precedes trim_log.lua for the catalogue's log. Instead of deleting the entries before the position, it replaces each
-- of their records with the current one. No erased record remains, and a reader that is behind need not reload.
-- KEYS: those of trim_log.lua, then every shard.
local function get_sequence_number(id) return tonumber(string.match(id, '^%d+')) end

local position_number = get_sequence_number(ARGV[1])
local record_count = 0
for index = 4, #KEYS do record_count = record_count + redis.call('HLEN', KEYS[index]) end
-- To a reader that is more changes behind than there are records, a reload costs less than the log.
local first_kept_id = string.format('%.0f', math.max(position_number - record_count, 0))

local function rewrite_payload(id, payload)
  if get_sequence_number(id) > position_number then return payload end
  local records = {}
  local start = 1
  while start <= #payload do
    local length_0, length_1, length_2, length_3 = string.byte(payload, start + 64, start + 67)
    local stop = start + length_0 + 256 * (length_1 + 256 * (length_2 + 256 * length_3))
    local flags = string.byte(payload, start + 72)
    local is_audience = flags % 32 >= 16
    local field = string.sub(payload, start, start + 7) .. (is_audience and 'a' or '')
    local current = redis.call('HGET', KEYS[4 + string.byte(field) % (#KEYS - 3)], field)
    if current then
      records[#records + 1] = current
    elseif flags == 0 then -- a deletion: keep its key, and replace its id with an empty one (a length of 83 bytes)
      records[#records + 1] = string.sub(payload, start, start + 63) .. '\83' .. string.rep('\0', 15) .. '\255[]'
    end
    start = stop
  end
  return table.concat(records)
end

