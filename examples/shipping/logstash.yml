# The settings for logstash.conf. It deletes a file once it has read it, which is before the cluster has the documents,
# so they must wait on disk. Put path.data on a volume that outlives the container.
queue.type: persisted
queue.checkpoint.writes: 1 # or a crash loses up to 1,024 events that were read
