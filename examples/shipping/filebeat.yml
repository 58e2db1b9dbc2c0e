# Filebeat, for the closed files of `ndjson:/var/log/gputrace`.
# Install the index template first (see docs/destinations.md), or the first write makes an index of the wrong types.
#
# This leaves the files in place. gputrace counts what `max_disk` deletes as lost, as it cannot know what was shipped:
# to avoid that, delete old files on a timer before the cap is reached.

filebeat.inputs:
  - type: filestream
    id: gputrace
    paths: ["/var/log/gputrace/*.ndjson"] # not *.part, which is still being written
    # A file of one task is shorter than the default of 1,024 bytes, and would never be read.
    prospector.scanner.fingerprint: { enabled: true, length: 128 }
    file_identity.fingerprint: ~
    publisher_pipeline.disable_host: true # the document names its own host
    parsers:
      - ndjson: { target: "", overwrite_keys: true }

processors:
  # An id of its own, so that a document that is sent twice is stored once.
  - fingerprint: { fields: [trace_id, span_id], target_field: "@metadata._id" }
  - drop_fields: { fields: [agent, ecs, input, log], ignore_missing: true }

timestamp.precision: nanosecond # the default cuts each start to a millisecond

setup.template.enabled: false
setup.ilm.enabled: false

output.elasticsearch:
  hosts: ["${ELASTICSEARCH_URL}"]
  api_key: "${ELASTICSEARCH_API_KEY}" # as id:key
  index: traces-gputrace-default
