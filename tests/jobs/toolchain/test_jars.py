import zipfile

import pytest

from jobs.toolchain import jars
from schemas.errors import UserError


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """An empty Maven repository on disk, and an empty jar cache."""
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("DEFAULT_ARTIFACT_REPOSITORY", (tmp_path / "mirror").as_uri())
    return tmp_path / "mirror"


def test_jars_are_fetched_once_from_the_users_mirror(mirror, monkeypatch):
    monkeypatch.setitem(jars._JAR_GROUPS, "delta", jars._JarGroup("Reading Delta input", ("io.example:part:1.0",)))
    with pytest.raises(UserError, match=r"(?s)Reading Delta input needs jars.*io\.example#part;1\.0: not found"):
        jars.fetch_jars("delta")
    assert jars.get_jar_settings() == {}

    artifact_directory = mirror / "io/example/part/1.0"
    artifact_directory.mkdir(parents=True)
    zipfile.ZipFile(artifact_directory / "part-1.0.jar", "w").close()
    (artifact_directory / "part-1.0.pom").write_text(
        "<project><groupId>io.example</groupId><artifactId>part</artifactId><version>1.0</version></project>"
    )
    jar_directory = jars.fetch_jars("delta")
    assert [jar.name for jar in jar_directory.iterdir()] == ["io.example_part-1.0.jar"]
    assert jars.get_jar_settings()["spark.driver.extraClassPath"] == f"{jar_directory}/*"
    assert "DeltaSparkSessionExtension" in jars.get_jar_settings()["spark.sql.extensions"]

    monkeypatch.setenv("JAVA_HOME", str(mirror))
    assert jars.fetch_jars("delta") == jar_directory
    with pytest.raises(UserError, match="JAVA_HOME"):
        jars.fetch_jars("s3")


def test_s3_settings_follow_the_aws_variables_and_contain_no_secret(mirror, monkeypatch):
    jars._get_jar_directory("s3").mkdir(parents=True)
    for name in ("AWS_EC2_METADATA_DISABLED", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:8333")
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush")
    settings = {key.removeprefix("spark.hadoop.fs.s3a."): value for key, value in jars.get_jar_settings().items()}
    assert (settings["endpoint"], settings["endpoint.region"]) == ("http://127.0.0.1:8333", "eu-west-1")
    assert settings["path.style.access"] == "true"
    providers = [name.rpartition(".")[2] for name in settings["aws.credentials.provider"].split(",")]
    assert providers == ["EnvironmentVariableCredentialsProvider", "ProfileCredentialsProvider"]
    assert "hush" not in str(settings)
