-- Returns those of a user's pages in a time range that contain any of some items.
-- KEYS: the user's pages. ARGV: the first and last Unix millisecond; then the packed key of each item.
local blocks = {}
for _, block in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], ARGV[1], ARGV[2])) do
  for index = 3, #ARGV do
    if string.find(block, ARGV[index], 1, true) then
      blocks[#blocks + 1] = block
      break
    end
  end
end
return blocks
