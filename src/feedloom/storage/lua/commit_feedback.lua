-- Writes feedback documents of one partition, and appends their changed rows to its feedback log.
-- KEYS: the log, its head, the partition's feedback users and feedback metadata; then each feedback document, followed
--   by its user document.
-- ARGV: a token for the log; then for each document: the user's digest, the version of the user document that it was
--   derived from, the block of changed rows, and its arguments for `compare_and_set`.
-- Returns the 0-based indices of the documents that conflicted.
local MAX_ENTRY_BYTES = 262144 -- an entry ends with the first block that reaches this size

-- Returns the size of the list block at `offset`. Its row count is its first word, shifted left by 21 bits.
local function get_block_bytes(payload, offset)
  local low, middle, high = string.byte(payload, offset + 3, offset + 5)
  return 16 + 16 * math.floor((low + 256 * middle + 65536 * high) / 32)
end

local conflicts = {}
local blocks = {}
local start = 2
for index = 5, #KEYS, 2 do
  local is_written = false
  if (redis.call('HGET', KEYS[index + 1], 'v') or '') == ARGV[start + 1] then
    is_written = compare_and_set(KEYS[index], start + 3)
  end
  if is_written then
    redis.call('SADD', KEYS[3], ARGV[start])
    blocks[#blocks + 1] = ARGV[start + 2]
  else
    conflicts[#conflicts + 1] = (index - 5) / 2
  end
  start = start + 8 + ARGV[start + 6] + ARGV[start + 7]
end
local payload = table.concat(blocks)
if payload ~= '' then
  local stop = 0
  while stop < #payload do
    local entry_start = stop
    while stop < #payload and stop - entry_start < MAX_ENTRY_BYTES do stop = stop + get_block_bytes(payload, stop) end
    append_feedback(KEYS[1], KEYS[2], ARGV[1], string.sub(payload, entry_start + 1, stop))
  end
  redis.call('HSET', KEYS[4], 'ttl', ARGV[7])
end
return conflicts
