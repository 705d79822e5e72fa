# shellcheck shell=bash disable=SC2154 # $cache comes from common.sh
# Installs and runs Apache Kafka, its tools, and Debezium on Kafka Connect, from Maven's jars.

kafka_version=4.4.0
debezium_version=3.7.1.Final
cloudevents_version=4.0.1
broker_jars=kafka-$kafka_version

# from_maven DIR GROUP:ARTIFACT:VERSION...: the artifacts, their dependencies and a logger.
from_maven() {
  local dir=$1 coordinates group artifact version
  shift
  need mvn maven
  mkdir -p "$dir"
  {
    echo '<project><modelVersion>4.0.0</modelVersion>'
    echo '<groupId>local</groupId><artifactId>jars</artifactId><version>1</version><dependencies>'
    for coordinates in org.slf4j:slf4j-simple:1.7.36 org.slf4j:slf4j-api:1.7.36 "$@"; do
      IFS=: read -r group artifact version <<<"$coordinates"
      echo "<dependency><groupId>$group</groupId><artifactId>$artifact</artifactId><version>$version</version></dependency>"
    done
    echo '</dependencies></project>'
  } >"$dir/pom.xml"
  MAVEN_OPTS="${MAVEN_OPTS:-} -Djansi.noreset=true" mvn --quiet --batch-mode --file "$dir/pom.xml" dependency:copy-dependencies \
    -DincludeScope=runtime -DoutputDirectory="$dir/jars"
}

# java_exec JARS [OPTION...] CLASS [ARG...]
java_exec() {
  local jars=("$cache/$1"/jars/*.jar) tuning=(-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xms96m -Xmx1g)
  if [[ -n ${OUTBOXD_FULL_SPEED:-} ]]; then
    # What Kafka's own start scripts set, with Connect's larger limit for both.
    tuning=(-Xms256m -Xmx2g -XX:+UseG1GC -XX:MaxGCPauseMillis=20 -XX:InitiatingHeapOccupancyPercent=35
      -XX:+ExplicitGCInvokesConcurrent -XX:MaxInlineLevel=15)
  elif [[ -e $cache/$1-classes/.complete ]]; then
    tuning+=("-XX:SharedArchiveFile=$cache/$1-classes/classes.jsa")
  fi
  exec java "${tuning[@]}" -XX:-UsePerfData -Djava.net.preferIPv4Stack=true \
    -Dorg.slf4j.simpleLogger.defaultLogLevel="${OUTBOXD_JAVA_LOG:-warn}" \
    -Dorg.slf4j.simpleLogger.showDateTime=true -Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS \
    -cp "$(IFS=: && echo "${jars[*]}")" "${@:2}"
}

kafka_install() {
  need java default-jre-headless
  cached "$broker_jars" from_maven "org.apache.kafka:kafka_2.13:$kafka_version"
  cached "$broker_jars-classes" archive_broker_classes
}

# Runs a broker once and keeps the classes that it loaded, which shortens every later start.
archive_broker_classes() {
  local dir=$1 port
  port=$(free_port)
  kafka_init "$dir/broker" 1 "$port" "1@127.0.0.1:$(free_port)" </dev/null
  OUTBOXD_FULL_SPEED='' java_exec "$broker_jars" "-XX:ArchiveClassesAtExit=$dir/classes.jsa" \
    kafka.Kafka "$dir/broker/server.properties" >"$dir/log" 2>&1 &
  within 120 listening "$port" || say "Kafka did not start: see $dir/log"
  kill $!
  wait $! || true
  rm -rf "$dir/broker"
}

# kafka_init DIR NODE_ID PORT VOTERS [FORMAT_OPTION...]: sets up one node of a KRaft cluster.
# VOTERS is `id@host:port,...`. Properties on standard input override these.
kafka_init() {
  local dir=$1 id=$2 port=$3 voters=$4 voter controller nodes
  IFS=, read -ra nodes <<<"$voters"
  for voter in "${nodes[@]}"; do
    if [[ $voter == "$id"@* ]]; then controller=${voter#*@}; fi
  done
  mkdir -p "$dir"
  cat >"$dir/server.properties" <<END
process.roles=broker,controller
node.id=$id
controller.quorum.voters=$voters
controller.listener.names=CONTROLLER
inter.broker.listener.name=PLAINTEXT
listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_PLAINTEXT:SASL_PLAINTEXT,SASL_SSL:SASL_SSL
listeners=PLAINTEXT://127.0.0.1:$port,CONTROLLER://$controller
log.dirs=$dir/data
num.partitions=3
default.replication.factor=${#nodes[@]}
min.insync.replicas=$((${#nodes[@]} / 2 + 1))
offsets.topic.num.partitions=1
offsets.topic.replication.factor=${#nodes[@]}
transaction.state.log.num.partitions=1
transaction.state.log.replication.factor=${#nodes[@]}
transaction.state.log.min.isr=$((${#nodes[@]} / 2 + 1))
share.coordinator.state.topic.replication.factor=${#nodes[@]}
share.coordinator.state.topic.min.isr=1
group.initial.rebalance.delay.ms=0
broker.heartbeat.interval.ms=500
socket.request.max.bytes=268435456
log.retention.ms=-1
log.retention.check.interval.ms=1000
log.initial.task.delay.ms=1000
log.segment.delete.delay.ms=1000
log.cleaner.backoff.ms=1000
log.cleaner.dedupe.buffer.size=4194304
END
  cat >>"$dir/server.properties"
  # Every node derives the same cluster id, and no two clusters share one.
  local cluster_id
  cluster_id=$(sha256sum <<<"$voters" | cut -c 1-21)A
  (OUTBOXD_FULL_SPEED='' java_exec "$broker_jars" kafka.tools.StorageTool format --cluster-id "$cluster_id" \
    --config "$dir/server.properties" "${@:5}" >/dev/null)
}

kafka_exec() { java_exec "$broker_jars" kafka.Kafka "$1/server.properties"; }

# kafka_tool_exec CLASS [ARG...]: one of Kafka's command-line tools.
kafka_tool_exec() {
  cached "kafka-tools-$kafka_version" from_maven \
    "org.apache.kafka:kafka-tools:$kafka_version" "org.apache.kafka:kafka_2.13:$kafka_version"
  OUTBOXD_FULL_SPEED='' java_exec "kafka-tools-$kafka_version" "$@"
}

# cloudevent_exec BROKERS TOPIC: Kafka's console consumer, with the CloudEvents SDK's deserializer.
cloudevent_exec() {
  cached "cloudevents-$cloudevents_version" from_maven "org.apache.kafka:kafka-clients:$kafka_version" \
    "org.apache.kafka:kafka-tools:$kafka_version" "io.cloudevents:cloudevents-kafka:$cloudevents_version"
  java_exec "cloudevents-$cloudevents_version" org.apache.kafka.tools.consumer.ConsoleConsumer \
    --bootstrap-server "$1" --topic "$2" --from-beginning --max-messages 1 \
    --formatter-property value.deserializer=io.cloudevents.kafka.CloudEventDeserializer
}

debezium_install() {
  need java default-jre-headless
  cached "debezium-$debezium_version" from_maven "org.apache.kafka:connect-runtime:$kafka_version" \
    "org.apache.kafka:kafka-clients:$kafka_version" "io.debezium:debezium-connector-postgres:$debezium_version"
}

# connect_exec WORKER_PROPERTIES [CONNECTOR_FILE...]: a standalone worker that has Debezium.
connect_exec() {
  debezium_install
  java_exec "debezium-$debezium_version" org.apache.kafka.connect.cli.ConnectStandalone "$@"
}
