-- Reads the segments that can hold rows in some ranges of one table; see `storage/segments.py`.
-- KEYS: the document, its segments. ARGV: the version read; the concatenated first and last position of each range;
--   the greatest of the last positions. The ranges are in order of their first positions.
-- Returns the segments, or nil if the document has another version.
local POSITION_BYTES = 17
if (redis.call('HGET', KEYS[1], 'v') or '') ~= ARGV[1] then return nil end
local segments = {}
local is_added = {}

local function add_segments(members)
  for _, member in ipairs(members) do
    local position = string.sub(member, 1, POSITION_BYTES)
    if not is_added[position] then segments[#segments + 1] = member end
    is_added[position] = true
  end
end

-- The byte after a segment's position is below 255, so this bound separates it from the next position.
local function get_bound_after(position) return '(' .. position .. '\255' end

local function add_range(first, last)
  local table_start = '[' .. string.sub(first, 1, 1)
  add_segments(redis.call('ZREVRANGEBYLEX', KEYS[2], get_bound_after(first), table_start, 'LIMIT', 0, 1))
  if first ~= last then add_segments(redis.call('ZRANGEBYLEX', KEYS[2], get_bound_after(first), get_bound_after(last))) end
end

local range_count = #ARGV[2] / (2 * POSITION_BYTES)
local first = string.sub(ARGV[2], 1, POSITION_BYTES)
if redis.call('ZLEXCOUNT', KEYS[2], get_bound_after(first), get_bound_after(ARGV[3])) <= range_count then
  add_range(first, ARGV[3]) -- the ranges are dense, as in a bulk load
else
  for start = 1, #ARGV[2], 2 * POSITION_BYTES do
    local middle = start + POSITION_BYTES
    add_range(string.sub(ARGV[2], start, middle - 1), string.sub(ARGV[2], middle, middle + POSITION_BYTES - 1))
  end
end
return segments
