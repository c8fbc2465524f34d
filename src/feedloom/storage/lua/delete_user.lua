-- Deletes a user document, if its version is the one that was read and the user has no followers.
-- KEYS: the document, the user's followers, the partition's user set. ARGV: the version read, the user's digest.
if redis.call('HGET', KEYS[1], 'v') == ARGV[1] and redis.call('EXISTS', KEYS[2]) == 0 then
  redis.call('DEL', KEYS[1])
  redis.call('SREM', KEYS[3], ARGV[2])
end
