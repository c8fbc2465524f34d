-- Deletes the id from a user's document, if the document's version is the one that was read and nobody follows the user.
-- KEYS: the document, the user's followers. ARGV: the version read, the new version.
if redis.call('HGET', KEYS[1], 'v') == ARGV[1] and redis.call('EXISTS', KEYS[2]) == 0 then
  redis.call('HDEL', KEYS[1], 'n')
  redis.call('HSET', KEYS[1], 'v', ARGV[2])
end
