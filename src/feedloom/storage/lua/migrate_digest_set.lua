-- Converts a digest set from format 1's chunks, of which the first is already a valid leaf.
-- KEYS: the user document. ARGV: the set's field, and a new version.
local chunk_number = 1
while true do
  local chunk_field = string.format('%s/%d', ARGV[1], chunk_number)
  local chunk = redis.call('HGET', KEYS[1], chunk_field)
  if not chunk then return end
  apply_operation(KEYS[1], ARGV[1], 0, chunk, 'add')
  redis.call('HDEL', KEYS[1], chunk_field)
  redis.call('HSET', KEYS[1], 'v', ARGV[2])
  chunk_number = chunk_number + 1
end
