-- Replaces or deletes baskets, and logs those that changed.
-- KEYS: the change log, its head, its trim marker, then the shards; all in one slot.
-- ARGV: a token for the log; the bytes of changes that the log keeps; then for each basket: its shard's index in KEYS,
--   its id and its record. A record with no items deletes the basket.
-- Returns the number of baskets that changed.
local HEADER_BYTES = 16

local changed_records = {}
local has_deleted = false
for index = 3, #ARGV, 3 do
  local shard = KEYS[tonumber(ARGV[index])]
  local basket_id = ARGV[index + 1]
  local record = ARGV[index + 2]
  if #record == HEADER_BYTES then
    if redis.call('HDEL', shard, basket_id) == 1 then
      changed_records[#changed_records + 1] = record
      has_deleted = true
    end
  elseif redis.call('HGET', shard, basket_id) ~= record then
    redis.call('HSET', shard, basket_id, record)
    changed_records[#changed_records + 1] = record
  end
end
if #changed_records > 0 then
  local payload = table.concat(changed_records)
  local sequence_number, id = append_entry(KEYS[1], KEYS[2], #payload, ARGV[1], payload)
  if has_deleted then redis.call('SET', KEYS[3], id) end
  local min_number = sequence_number - tonumber(ARGV[2])
  if min_number > 0 then redis.call('XTRIM', KEYS[1], 'MINID', string.format('%.0f', min_number)) end
end
return #changed_records
