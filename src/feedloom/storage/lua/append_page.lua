local MAX_LOG_LENGTH = 32768 -- entries per partition; only a namespace that is not built reaches it

local function append_feedback(log, head, token, blocks)
  if append_entry(log, head, 1, token, blocks) % 256 == 0 then
    redis.call('XTRIM', log, 'MAXLEN', '~', MAX_LOG_LENGTH)
  end
end

-- Adds a page to a user's pages and to the feedback log, unless the user's pages have it already.
-- KEYS, from `key_start` to the end: the user's pages, the log and its head; then, to register the page, the partition's
--   feedback users and its feedback metadata.
-- ARGV, from `start`: the page's block and its Unix milliseconds; then, to register the page, the user's
--   digest, the layout's id and JSON, and the TTL in seconds.
local function append_page(key_start, start)
  local pages = KEYS[key_start]
  if redis.call('ZADD', pages, ARGV[start + 1], ARGV[start]) == 0 then return end
  local low, middle, high = string.byte(ARGV[start], 13, 15) -- of the page's nonce
  local token = low + 256 * middle + 65536 * high
  -- In the log, the first four bytes of the user's digest replace the layout id. The key ends with the digest in hex.
  local user = tonumber(string.sub(pages, -32, -25), 16)
  local user_bytes = string.char(
    math.floor(user / 16777216), math.floor(user / 65536) % 256, math.floor(user / 256) % 256, user % 256
  )
  local block = string.sub(ARGV[start], 1, 8) .. user_bytes .. string.sub(ARGV[start], 13)
  append_feedback(KEYS[key_start + 1], KEYS[key_start + 2], string.format('%d', token), block)
  local ttl_seconds = ARGV[start + 5]
  if ttl_seconds then
    redis.call('SADD', KEYS[key_start + 3], ARGV[start + 2])
    redis.call('HSET', KEYS[key_start + 4], ARGV[start + 3], ARGV[start + 4], 'ttl', ttl_seconds)
    redis.call('EXPIRE', pages, ttl_seconds)
    redis.call('ZREMRANGEBYSCORE', pages, '-inf', string.format('%.0f', ARGV[start + 1] - 1000 * ttl_seconds))
  end
end

