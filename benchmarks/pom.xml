<?xml version="1.0" encoding="UTF-8"?>
<!-- Names the jars that a Kafka broker and Kafka's tools run from. Nothing is built. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>quorumlog</groupId>
  <artifactId>benchmark-peers</artifactId>
  <version>1</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka_2.13</artifactId>
      <version>4.4.0</version>
    </dependency>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka-tools</artifactId>
      <version>4.4.0</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
